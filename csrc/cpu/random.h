// The bits behind the `random` kernel, for kernels that draw as they go.
#pragma once

#include "core/philox.h"
#include "cpu/simd.h"

namespace tinyflux::cpu {

// The 32-bit words of the draw that `state` names, from the block `first_block` on. Writes `count`
// of them, rounded up to a multiple of `kWordsAtOnce`.
inline constexpr int kWordsAtOnce = 4 * kLanes<double>;
void random_words(const philox::Word* state, int64_t first_block, int64_t count, uint32_t* words);

}  // namespace tinyflux::cpu
