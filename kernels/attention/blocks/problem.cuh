// Attention over chosen blocks of keys, turned round as for experts: a block stays in shared memory, and the queries
// that chose it are gathered.
//
// Here a query is a position together with the group of heads that share a key head, and it has `top_k` slots. A slot
// has a row for each head of the group. A plane is one key head of one entry of the batch, and queries are numbered as
// [planes, length]. A chunk of them is some whole planes, or a piece of one.
//
// A launch takes a section: some chunks, in each of which the slots have been sorted by block. One kernel writes the
// part of the result that each of a chunk's slots gives, and a second merges each query's parts.
#pragma once

#include "attention/operands.cuh"

namespace moe_gate::attention::blocks {

// The keys of a block that a slot's query sees, and how many of the block's keys are in use.
struct alignas(4) Span {
  uint8_t begin, end, keys, unused;
};

// What both passes are given. Packed sequences are a batch of one.
struct Section {
  HeadTensor q, k, v;
  int const* blocks;        // [batch, length, key heads, top_k]
  int const* cu_seqlens_q;  // null unless packed
  int const* cu_seqlens_k;
  int const* seqused_k;  // may be null
  int* labels;           // [slots]: see `label_kernel`. The passes get them sorted, unless `order` is null
  Span* spans;           // [slots]
  int* places;           // [slots]: where each slot's part lies in its chunk, or -1 if it has none
  int64_t const* order;  // [slots]: the slot that each sorted label came from
  int* counts;           // [chunks], zero at first: the slots that see a key. Null if `order` is
  void* parts;           // [rows of a chunk, Config::kHeadDim]: see `store_part`
  int sequences, causal, window, top_k, block_size;
  float scale;
  int chunk_planes, plane_chunks;  // at least one of them is 1
  int chunk_queries;               // the last chunk of a plane, or of all, may have fewer
  int first_chunk, chunks, resident_ctas;

  MOE_HOST_DEVICE int planes() const { return k.batch * k.heads; }

  // A block's label is the number of its first key in its chunk's [planes, keys]. This one follows all of those.
  MOE_HOST_DEVICE int no_block() const { return chunk_planes * k.length; }
};

// A place in [batch, key heads, length], of a query or of a key.
struct Place {
  int batch, key_head, position;
};

// One chunk of a section, or several together.
struct Chunk {
  Section section;
  Divisor group, top_k, key_heads, query_length, key_length;
  int number, first_plane;   // the number counts from the section's first
  int section_start;         // the number of the section's first query
  int first_query, queries;  // within the section
  int finished_planes;       // those whose last query it holds

  Chunk(Section const& section, int number, int count = 1)
      : section(section),
        group(section.q.heads / section.k.heads),
        top_k(section.top_k),
        key_heads(section.k.heads),
        query_length(section.q.length),
        key_length(section.k.length),
        number(number),
        first_plane(start_of(number) / section.q.length),
        section_start(start_of(0)),
        first_query(start_of(number) - section_start),
        queries(start_of(number + count) - start_of(number)),
        finished_planes(start_of(number + count) / section.q.length - first_plane) {}

  MOE_HOST_DEVICE int slots() const { return queries * top_k.value; }
  MOE_DEVICE Place query(int in_section) const { return place(0, section_start + in_section, query_length); }
  MOE_DEVICE Place key(int label) const { return place(first_plane, label, key_length); }

  // The number of a head's row in [batch, length, heads].
  MOE_DEVICE int row(Place query, int in_group) const {
    return (query.batch * section.q.length + query.position) * section.q.heads + head(query, in_group);
  }
  MOE_DEVICE int head(Place query, int in_group) const { return query.key_head * group.value + in_group; }

 private:
  int start_of(int in_section) const {
    int chunk = section.first_chunk + in_section;
    int plane = least(chunk / section.plane_chunks * section.chunk_planes, section.planes());
    return plane * section.q.length + chunk % section.plane_chunks * section.chunk_queries;
  }

  MOE_DEVICE Place place(int from_plane, int index, Divisor const& length) const {
    int passed = index / length, plane = from_plane + passed, batch = plane / key_heads;
    return {batch, plane - batch * key_heads.value, index - passed * length.value};
  }
};

template <class Arguments>
struct Params {
  CUtensorMap k, v;
  Chunk chunk;
  Arguments args;
  float scale_log2;
};

// Calls launch(params, ctas) for each chunk of the section.
template <class Config, class Arguments, class Launch>
cudaError_t for_each_chunk(Arguments const& args, Launch launch) {
  Section const& section = args.section;
  Params<Arguments> params{{}, {}, Chunk(section, 0), args, section.scale * kLog2E};
  MOE_TRY(encode_tiles(params.k, section.k, Config::kBlockKeys, 1));
  MOE_TRY(encode_tiles(params.v, section.v, Config::kBlockKeys, 1));
  for (int number = 0; number < section.chunks; ++number) {
    params.chunk = Chunk(section, number);
    MOE_TRY(launch(params, dim3(least(params.chunk.slots(), section.resident_ctas))));
  }
  return cudaSuccess;
}

}  // namespace moe_gate::attention::blocks
