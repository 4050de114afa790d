// Copies the slices that indices select. One that is out of range is reported, and gives zeros.
#include "indexing.cuh"

KERNEL gather(T* slices, const T* array, const __grid_constant__ Indices indices,
              const __grid_constant__ Slice slice) {
  i64 number = thread_index();
  const Slice::Piece piece = slice.piece(take(number, slice.loops.iterations));
  if (number >= indices.loops.iterations) return;
  const Position position = indices.resolve(number);
  Pack<T, kPack> values = {};
  if (position.array != kOutOfRange) {
    values = load<T, kPack>(array + position.array + piece.array, piece.count, slice.array_step);
  }
  store(slices + position.slice + piece.slice, values, piece.count, slice.slice_step);
}
