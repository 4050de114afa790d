// Elementwise kernels and reductions, generated from source. Other kernels are built from them too.
#pragma once

#include "core/program.h"
#include "cuda/schedule.h"

namespace tinyflux::cuda {

using Values = std::vector<Value>;

// CUDA statements that set the outputs y[0], y[1], ... from the inputs x[0], x[1], ..., all of the
// type T. They may call what kernels/arithmetic.cuh defines.
struct Expression {
  DType compute;
  std::string statements;
};

// The outputs have one shape, to which the inputs broadcast.
void map(Schedule& schedule, const Values& outputs, const Values& inputs,
         const Expression& expression);

// Folds every axis along which the outputs, all of one shape, would have to broadcast. Bit i of
// `accumulate` makes the fold of output i start from what it holds.
void reduce(Schedule& schedule, const Values& outputs, const Values& inputs,
            const Expression& expression, int64_t accumulate = 0,
            Reduction reduction = Reduction::Sum);

// Returns `to`.
Value copy(Schedule& schedule, const Value& to, const Value& from);

// Launches nothing if the two turn out to be the same elements.
void copy_unless_same(Schedule& schedule, const Value& to, const Value& from);

// `to = activation(from + addend)`, where the addend may be absent and any two may coincide.
void epilogue(Schedule& schedule, const Value& to, const Value& from, const Value& addend,
              int64_t activation);

// `value`, or a number to stand for it if it is absent.
inline Value or_else(const Value& value, double number) {
  return value.present() ? value : Value::number(number);
}

}  // namespace tinyflux::cuda
