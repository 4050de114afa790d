// Folds the results of an expression. A team makes one output, or a pack of them if the innermost
// loop is kept. Long folds are cut into gridDim.y parts, whose outputs lie `part_step` apart.
#include "expression.cuh"
#include "fold.cuh"

template <class S>
DEVICE void finish(S* out, Lanes totals, bool accumulate, i64 count, i64 step) {
  if (accumulate) {
    const Lanes old = load<T, kPack>(out, count, step);
    UNROLL for (int lane = 0; lane < kPack; ++lane) totals[lane] = Fold{}(old[lane], totals[lane]);
  }
  store(out, totals, count, step);
}

// Bit i of `accumulate` makes output i's fold start from what it holds.
KERNEL reduce(const __grid_constant__ Operands operands, const __grid_constant__ Loops kept,
              const __grid_constant__ Loops reduced, Teams teams, i64 part_step, i64 accumulate) {
  const Fold f;
  const bool folds_lanes = operands.steps[0] == 0, works = teams.item() < kept.iterations;
  Offsets start = {};
  if (works) kept.advance(teams.item(), start);

  Lanes totals[kOutputs];
  UNROLL for (int i = 0; i < kOutputs; ++i) totals[i] = splat<T, kPack>(Fold::identity());
  for (i64 step = blockIdx.y * teams.width + teams.member(); works && step < reduced.iterations;
       step += gridDim.y * teams.width) {
    Offsets offsets;
    UNROLL for (int i = 0; i <= kOperands; ++i) offsets[i] = start[i];
    reduced.advance(step, offsets);
    Lanes results[kOutputs];
    operands.evaluate(offsets, results);
    UNROLL for (int lane = 0; lane < kPack; ++lane) {
      if (lane >= operands.remaining(offsets)) continue;
      UNROLL for (int i = 0; i < kOutputs; ++i) totals[i][lane] =
          f(totals[i][lane], results[i][lane]);
    }
  }

  UNROLL for (int i = 0; i < kOutputs; ++i) {
    UNROLL for (int lane = 1; lane < kPack; ++lane) {
      if (folds_lanes) {
        totals[i][0] = f(totals[i][0], totals[i][lane]);
      } else {
        totals[i][lane] = teams.fold(totals[i][lane], f);
      }
    }
    totals[i][0] = teams.fold(totals[i][0], f);
  }
  if (!works || teams.member() != 0) return;
  const i64 count = folds_lanes ? 1 : operands.remaining(start);
#define X(i, S)                                                                                    \
  finish(operands.at<S>(i, start) + blockIdx.y * part_step, totals[i], accumulate >> i & 1, count, \
         operands.steps[i]);
  OUTPUTS(X)
#undef X
}
