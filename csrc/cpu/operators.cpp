// One loop for each operator of core/operators.h and each type in its domain.
#include "cpu/arithmetic.h"
#include "cpu/interpreter.h"

namespace tinyflux::cpu {
namespace {

template <class T>
constexpr bool within(Opcode opcode, Domain domain) {
  if (std::is_integral_v<T> && sizeof(T) < 8) return is_modular(opcode) || keeps_range(opcode);
  return domain == Domain::Any || (domain == Domain::Integer) == std::is_integral_v<T>;
}

template <class T, class Expression>
void apply(T* out, const Source<T>* values, const int* arguments, int64_t count) {
  const Source<T> a = values[arguments[0]], b = values[arguments[1]], c = values[arguments[2]];
  for (int64_t i = 0; i < count; i += kLanes<T>) {
    // The processor's own prefetcher stops at each page, and idles during a program's other steps.
    __builtin_prefetch(out + i + 1024 / sizeof(T));
    __builtin_prefetch(a.data + (i & a.mask) + 4096 / sizeof(T), 0, 2);
    store(out + i,
          Expression::template of<T>(load(a.data + (i & a.mask)), load(b.data + (i & b.mask)),
                                     load(c.data + (i & c.mask)), Vec<T>{}, splat(T(1))));
  }
}

#define X(name, arity, domain, expression)                      \
  struct name##_operator {                                      \
    template <class T, class V>                                 \
    TINYFLUX_INLINE static V of(V a, V b, V c, V zero, V one) { \
      return expression;                                        \
    }                                                           \
  };
TINYFLUX_OPERATORS(X)
#undef X

}  // namespace

template <class T>
StepFunction<T> step_function(Opcode opcode) {
#define X(name, arity, domain, expression)                        \
  if constexpr (within<T>(Opcode::name, Domain::domain)) {        \
    if (opcode == Opcode::name) return apply<T, name##_operator>; \
  }
  TINYFLUX_OPERATORS(X)
#undef X
  return nullptr;
}

template StepFunction<float> step_function(Opcode);
template StepFunction<double> step_function(Opcode);
template StepFunction<int64_t> step_function(Opcode);
template StepFunction<int32_t> step_function(Opcode);
template StepFunction<uint8_t> step_function(Opcode);

}  // namespace tinyflux::cpu
