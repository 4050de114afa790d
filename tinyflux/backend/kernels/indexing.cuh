// What gather and scatter share. The host defines the element type T, kIndices and kRank.
#pragma once

#include "threads.cuh"

constexpr int kPack = sizeof(T) < 2 ? 8 : 16 / sizeof(T);

// Where a slice starts in the indexed array, and among the slices.
struct alignas(16) Position {
  i64 array, slice;
};
constexpr i64 kOutOfRange = kLeastInteger;

struct Indices {
  const i64* data[kIndices];
  i64 sizes[kIndices], strides[kIndices], axes[kIndices];  // of the indexed axes
  Nest<kIndices + 1, kRank> loops;                         // over the indices and the slices
  Fault* fault;

  DEVICE Position resolve(i64 number) const {
    i64 offsets[kIndices + 1] = {};
    loops.advance(number, offsets);
    Position position{0, offsets[kIndices]};
    UNROLL for (int k = 0; k < kIndices; ++k) {
      const i64 index = data[k][offsets[k]];
      if (index < -sizes[k] || index >= sizes[k]) {
        fault->report(Fault::kIndex, index, axes[k], sizes[k]);
        return {kOutOfRange, position.slice};
      }
      position.array += (index < 0 ? index + sizes[k] : index) * strides[k];
    }
    return position;
  }
};

// The packs of one slice.
struct Slice {
  Nest<3, kRank> loops;
  i64 length, array_step, slice_step;  // of the innermost loop

  struct Piece {
    i64 array, slice, count;
  };
  DEVICE Piece piece(i64 number) const {
    i64 offsets[3] = {};
    loops.advance(number, offsets);
    return {offsets[0], offsets[1], length - offsets[2]};
  }
};
