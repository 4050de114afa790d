// Evaluates an expression at every index, one pack to a thread.
#include "expression.cuh"

KERNEL map(const __grid_constant__ Operands operands, const __grid_constant__ Loops loops) {
  if (thread_index() >= loops.iterations) return;
  Offsets offsets = {};
  loops.advance(thread_index(), offsets);
  const i64 count = operands.remaining(offsets);
  if (count <= 0) return;
  Lanes results[kOutputs];
  operands.evaluate(offsets, results);
#define X(i, S) store(operands.at<S>(i, offsets), results[i], count, operands.steps[i]);
  OUTPUTS(X)
#undef X
}
