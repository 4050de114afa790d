// Which source pixels each target pixel of a convolution reads, and with which weights.
#pragma once

#include <vector>

#include "cpu/conv/geometry.h"

namespace tinyflux::cpu {

// Target pixels that use the same taps. The forward pass has one phase. The input gradient of a
// strided convolution has one per remainder of the position, and so multiplies no inserted zeros.
struct Phase {
  Point remainder;
  std::vector<Point> offsets;  // of each tap within the window, in row-major order
  int64_t first_slot;          // how many taps the earlier phases have
  int64_t run;                 // taps come in runs of so many adjacent pixels
};

// Window q gives the target pixels `q * target_step + remainder`, one for each phase. Taps that
// only ever meet padding are left out.
struct Taps {
  TINYFLUX_PLANNING explicit Taps(const Convolution& conv);

  Point grid, target_step;
  Window window;
  std::vector<Phase> phases;
  std::vector<int64_t> slots;  // each tap's place among those of all the phases, or -1
  std::vector<int64_t> used;   // the tap in each slot
};

}  // namespace tinyflux::cpu
