// What mma and wgmma share: the input types, and the accumulator's layout.

#ifndef MOD_EMULATOR_OPS_FRAGMENTS_H
#define MOD_EMULATOR_OPS_FRAGMENTS_H

#include "Machine/Block.h"
#include "Ptx/Statement.h"

namespace emu {

inline void requireFullWarp(LaneMask lanes) {
  if (lanes != allLanes)
    fail(CUDA_ERROR_ILLEGAL_INSTRUCTION,
         "a matrix instruction needs 32 lanes, but the warp has ",
         std::popcount(lanes));
}

inline void takeSyncAligned(Statement &s) {
  s.needOneOf("sync");
  s.needOneOf("aligned");
  s.in.flow = Flow::SyncWarp;
}

inline void countProduct(Warp &warp, unsigned multiplyAdds) {
  ++warp.block->counters.mmaInstructions;
  warp.block->counters.mmaMultiplyAdds += multiplyAdds;
}

// How each input type lies in a word.
struct F16Input {
  static constexpr unsigned perWord = 2;
  static float at(Bits word, unsigned i) { return halfToFloat(word >> 16 * i); }
};
struct BF16Input {
  static constexpr unsigned perWord = 2;
  static float at(Bits word, unsigned i) {
    return asFloat(word >> 16 * i << 16);
  }
};
struct TF32Input {
  static constexpr unsigned perWord = 1;
  static float at(Bits word, unsigned) { return asFloat(word & ~lowBits(13)); }
};
/// Sums of 32 such products are exact in f32.
struct S8Input {
  static constexpr unsigned perWord = 4;
  static float at(Bits word, unsigned i) {
    return static_cast<int8_t>(word >> 8 * i);
  }
};

using Product = float[16][8];

/// Tensor cores round their sums toward zero, so errors add up with the depth.
inline float addTruncating(float a, float b) {
  // Knuth's TwoSum. The error is NaN unless the sum is finite.
  float sum = a + b, part = sum - a, error = (a - (sum - part)) + (b - part);
  bool isTooLarge = (sum > 0 ? -error : error) > 0;
  return asFloat(std::bit_cast<uint32_t>(sum) - isTooLarge);
}

/// Adds the product to the accumulator at `c`, and writes the result to `d`.
inline void accumulate(Warp &warp, Type type, const Product &product,
                       const RowId *d, const RowId *c) {
  auto at = [&](unsigned i, unsigned lane) {
    return product[i / 2 * 8 + lane / 4][lane % 4 * 2 + i % 2];
  };
  // The result may reuse the accumulator's registers in any order.
  Row results[4];
  unsigned count = type.is(Format::F16) ? 2 : 4;
  for (unsigned i = 0; i < count; ++i) {
    const Row &old = warp[c[i]];
    if (type.is(Format::F32)) {
      float terms[warpSize];
      for (unsigned lane = 0; lane < warpSize; ++lane)
        terms[lane] = at(i, lane);
      for (unsigned lane = 0; lane < warpSize; ++lane)
        results[i][lane] =
            fromFloat(addTruncating(asFloat(old[lane]), terms[lane]));
    } else if (type.is(Format::F16)) {
      for (unsigned lane = 0; lane < warpSize; ++lane)
        results[i][lane] =
            encodeFloat(halfToFloat(old[lane]) + at(2 * i, lane), Format::F16) |
            encodeFloat(halfToFloat(old[lane] >> 16) + at(2 * i + 1, lane),
                        Format::F16)
                << 16;
    } else {
      for (unsigned lane = 0; lane < warpSize; ++lane)
        results[i][lane] = old[lane] + static_cast<int64_t>(at(i, lane));
    }
  }
  for (unsigned i = 0; i < count; ++i)
    warp[d[i]] = results[i];
}

} // namespace emu

#endif // MOD_EMULATOR_OPS_FRAGMENTS_H
