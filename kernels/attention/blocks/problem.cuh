// Attention over chosen blocks of keys, turned round as for experts: a block stays in shared memory, and the queries
// that chose it are gathered.
//
// Here a query is a position together with the group of heads that share a key head. Queries are numbered as
// [batch, key heads, length], and each has `top_k` slots. A launch takes a section of the queries, whose slots have
// been sorted by block within each chunk. One kernel writes the part of the result that each of a chunk's slots gives,
// and a second merges each query's parts. A slot has a row for each head of the group.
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
  int first_query, queries, chunk_queries, resident_ctas;

  // A block's label is the number of its first key in [batch, key heads, keys]. This one follows all of those.
  MOE_HOST_DEVICE int no_block() const { return k.batch * k.heads * k.length; }
};

// A place in [batch, key heads, length], of a query or of a key.
struct Place {
  int batch, key_head, position;
};

struct Chunk {
  Section section;
  Divisor group, top_k, key_heads, query_length, key_length;
  int number, first_query, queries;  // within the section

  Chunk(Section const& section, int number)
      : section(section),
        group(section.q.heads / section.k.heads),
        top_k(section.top_k),
        key_heads(section.k.heads),
        query_length(section.q.length),
        key_length(section.k.length),
        number(number),
        first_query(number * section.chunk_queries),
        queries(least(section.queries - first_query, section.chunk_queries)) {}

  MOE_HOST_DEVICE int slots() const { return queries * top_k.value; }
  MOE_DEVICE Place query(int in_section) const { return place(section.first_query + in_section, query_length); }
  MOE_DEVICE Place key(int label) const { return place(label, key_length); }

  // The number of a head's row in [batch, length, heads].
  MOE_DEVICE int row(Place query, int in_group) const {
    return (query.batch * section.q.length + query.position) * section.q.heads + head(query, in_group);
  }
  MOE_DEVICE int head(Place query, int in_group) const { return query.key_head * group.value + in_group; }

 private:
  MOE_DEVICE Place place(int index, Divisor const& length) const {
    int plane = index / length, batch = plane / key_heads;
    return {batch, plane - batch * key_heads.value, index - plane * length.value};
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
  for (int number = 0; number < ceil_div(section.queries, section.chunk_queries); ++number) {
    params.chunk = Chunk(section, number);
    MOE_TRY(launch(params, dim3(least(params.chunk.slots(), section.resident_ctas))));
  }
  return cudaSuccess;
}

}  // namespace moe_gate::attention::blocks
