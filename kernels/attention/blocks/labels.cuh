// From the caller's ids, which may be anything, to the labels that the slots are sorted by.
#pragma once

#include "attention/blocks/problem.cuh"
#include "common/pack.cuh"

namespace moe_gate::attention::blocks {

MOE_DEVICE Sequence sequence_of(Section const& section, Place query) {
  int const* bounds = section.cu_seqlens_q;
  return {section, bounds ? find_sequence(bounds, section.sequences, query.position) : query.batch};
}

// A thread for each slot. Its label is its block's, plus `no_block() + 1` for each earlier chunk. A slot that sees no
// key, or repeats an earlier id of its query, has no block, and so goes to the end of its chunk.
__global__ void __launch_bounds__(kRowThreads) label_kernel(__grid_constant__ Chunk const whole) {
  Section const& section = whole.section;
  int slot = blockIdx.x * kRowThreads + threadIdx.x, number = slot / whole.top_k, size = section.block_size;
  wait_for_previous_kernel();
  if (number >= whole.queries) return;
  Place query = whole.query(number);
  Sequence sequence = sequence_of(section, query);

  int const* ids = section.blocks + int64_t(whole.row(query, 0) / whole.group) * section.top_k;
  int choice = slot - number * section.top_k, id = ids[choice];
  bool kept = id >= 0 && id < ceil_div(sequence.keys, size);
  for (int earlier = 0; earlier < choice; ++earlier) kept &= ids[earlier] != id;

  int first = kept ? id * size : 0, keys = least(sequence.keys - first, size);
  int later_queries = sequence.first_query + sequence.queries - 1 - query.position;
  int reach = sequence.keys - (section.causal ? later_queries : 0) - first;
  int begin = most(reach - section.window, 0), end = least(reach, keys);
  kept &= begin < end;

  int plane = query.batch * section.k.heads + query.key_head;
  int chunk = plane / section.chunk_planes * section.plane_chunks + query.position / section.chunk_queries;
  int label = plane % section.chunk_planes * section.k.length + sequence.first_key + first;
  chunk -= section.first_chunk;
  section.labels[slot] = chunk * (section.no_block() + 1) + (kept ? label : section.no_block());
  section.spans[slot] = {uint8_t(begin), uint8_t(end), uint8_t(keys)};
  section.places[slot] = -1;
  if (!kept || !section.counts) return;
  unsigned alike = __match_any_sync(__activemask(), chunk);
  if (threadIdx.x % 32 == __ffs(alike) - 1) atomicAdd(section.counts + chunk, __popc(alike));
}

template <class Config>
cudaError_t launch_label(Queue queue, Section const& section) {
  Chunk whole(section, 0, section.chunks);
  return launch<label_kernel>(Cell::geometry(whole.queries, section.top_k), queue, whole);
}

}  // namespace moe_gate::attention::blocks
