// Moves two-dimensional tiles between strided memory of any dtype and dense buffers of type T.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace tinyflux::cpu {

struct Tile {
  int64_t rows, columns;

  int64_t size() const { return rows * columns; }
};

// The bytes between an operand's rows and between its columns.
struct Pitch {
  int64_t row, column;
};

template <class T>
struct TileAccess {
  void (*load)(T* buffer, const char* memory, Pitch, Tile);
  void (*store)(const T* buffer, char* memory, Pitch, Tile);

  static TileAccess of(DType dtype);  // An int32_t or uint8_t buffer takes no float dtype.
};

}  // namespace tinyflux::cpu
