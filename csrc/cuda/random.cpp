// "random".
#include "cuda/geometry.h"

namespace tinyflux::cuda::random {

struct Generator {
  int64_t distribution;
  DType dtype;
  const char* kernel;
  int64_t per_thread;
};

constexpr Generator kGenerators[] = {
    {0, DType::Float32, "uniform_float", 4}, {0, DType::Float64, "uniform_double", 2},
    {1, DType::Float32, "normal_float", 2},  {1, DType::Float64, "normal_double", 2},
    {2, DType::Int64, "integer", 2},         {3, DType::Bool, "bernoulli", 4}};

bool schedule_random(Schedule& schedule, const Call& call) {
  const Value out = call[0], state = call[1];
  if (!out.is_dense() || !absent_or_flat(state, DType::Int64, 2)) return false;
  for (const auto& [distribution, dtype, kernel, per_thread] : kGenerators) {
    if (distribution != call.integer("distribution") || dtype != out.dtype) continue;
    Parameters parameters(out, out.size(), state);
    for (int i : {2, 3}) parameters.add(call[i], dtype == DType::Int64 ? dtype : DType::Float64);
    schedule.launch(Source("random.cu").unfused(), kernel,
                    one_thread_each(ceil_div(out.size(), per_thread)), parameters);
    return true;
  }
  return false;
}

const Register random("random", schedule_random);

}  // namespace tinyflux::cuda::random
