// Where a program's buffers lie. That follows from their sizes and lifetimes alone, so a loaded
// program can be placed again.

#pragma once

#include "parts.h"

#include <bit>
#include <unordered_map>

namespace dy2st {

struct Placement {
  // Larger buffers are allocated one by one, as in eager, where the cost no longer matters.
  static constexpr size_t kLargestInArena = 64 << 10, kAlignment = 64;

  struct Changes {
    std::vector<int64_t> allocated, freed;
  };
  std::vector<Changes> changes;  // before and after each step, outside the arena
  std::vector<int64_t> allocated;  // by any step
  std::vector<std::pair<int64_t, size_t>> offsets;  // of the buffers in the arena
  std::optional<c10::Device> device;  // the arena's, if there is one
  size_t nbytes = 0;

  Placement() = default;
  Placement(const std::vector<Buffer>& buffers, const std::vector<Step>& steps) {
    // The latest freed block of a size goes first, being still in cache.
    std::unordered_map<size_t, std::vector<size_t>> spare;
    std::vector<std::optional<size_t>> offset_of(buffers.size());
    for (const Step& step : steps) {
      Changes& change = changes.emplace_back();
      for (int64_t index : step.born) {
        if (!fits(buffers.at(index))) {
          change.allocated.push_back(allocated.emplace_back(index));
          continue;
        }
        device = buffers[index].window.device();
        const size_t size = block_size(buffers[index]);
        auto& blocks = spare[size];
        if (blocks.empty()) blocks.push_back(std::exchange(nbytes, nbytes + size));
        offset_of[index] = offsets.emplace_back(index, blocks.back()).second;
        blocks.pop_back();
      }
      for (int64_t index : step.dead) {
        if (offset_of.at(index)) spare[block_size(buffers[index])].push_back(*offset_of[index]);
        else change.freed.push_back(index);
      }
    }
  }

 private:
  bool fits(const Buffer& buffer) const {
    const bool is_near = !device || device == buffer.window.device();
    return is_near && !buffer.returned && buffer.window.nbytes() <= kLargestInArena;
  }
  static size_t block_size(const Buffer& buffer) {
    return std::bit_ceil(std::max(buffer.window.nbytes(), kAlignment));
  }
};

}  // namespace dy2st
