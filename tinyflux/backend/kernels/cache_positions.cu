// Where new keys go in a cache. If they do not fit, every position is out of range, so that the
// scatter that follows writes nothing.
#include "threads.cuh"

KERNEL cache_positions(i64* positions, i64 count, i64 step, const i64* length, i64 capacity,
                       Fault* fault) {
  const i64 i = thread_index();
  if (i >= count) return;
  const bool fits = *length >= 0 && *length <= capacity - count;
  if (!fits) fault->report(Fault::kCapacity, *length, count, capacity);
  positions[i * step] = fits ? *length + i : capacity;
}
