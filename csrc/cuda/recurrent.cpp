// "recurrent" and "recurrent_backward": for each step, a product in cuBLAS and a kernel of gates.
#include "cuda/expression.h"
#include "cuda/gemm.h"
#include "cuda/geometry.h"

namespace tinyflux::cuda::recurrent {

constexpr int kGruV3 = 4;
constexpr int64_t kGates[] = {1, 1, 4, 3, 3};

class Recurrence {
 public:
  Recurrence(Schedule& schedule, const Call& call, const Value& y, const Value& weight,
             const Value& lengths)
      : schedule_(schedule),
        weight_(weight),
        count_(y.shape[0]),
        size_(y.shape[2]),
        steps(y.shape[1]),
        gates(kGates[call.integer("cell")]),
        reverse(call.integer("reverse")),
        resets_first(call.integer("cell") == kGruV3),
        sequences_(count_, steps, size_, reverse, lengths, schedule.gpu.fault_address()) {
    source_.type("T", y.dtype).constant("kCell", call.integer("cell")).constant("kGates", gates);
  }

  // Room for `count` values for each hidden unit of each sequence.
  Value scratch(int64_t count) {
    return schedule_.temporary(weight_.dtype, {count_, count * size_});
  }

  // Starts a state from `initial`, or from zeros.
  Value start(const Value& state, const Value& initial) {
    return state.present() ? copy(schedule_, state, or_else(initial, 0)) : state;
  }

  // The part of the product `u` that belongs to the gates from `first` up to `last`.
  Value columns(const Value& u, int first, int last) const {
    return u.view({count_, (last - first) * size_}, u.strides, first * size_);
  }
  Schedule::Step multiply(const Value& u, const Value& h, int first, int last) {
    const Value rows =
        weight_.view({size_, (last - first) * size_}, {1, size_}, first * size_ * size_);
    return schedule_.nested([&] { gemm(schedule_, columns(u, first, last), h, rows); });
  }
  Schedule::Step pull_back(const Value& dh, const Value& du, int first, int last, bool adds) {
    const Value rows = weight_.reshaped({(last - first) * size_, size_}, first * size_ * size_);
    return schedule_.nested(
        [&] { gemm(schedule_, dh, columns(du, first, last), rows, adds ? dh : Value::absent()); });
  }

  void launch(const char* kernel, const Parameters& arrays, int64_t t) {
    schedule_.launch(source_, kernel, one_thread_each(count_ * size_), sequences_, arrays, t);
  }

 private:
  Schedule& schedule_;
  Value weight_;
  int64_t count_, size_;

 public:
  const int64_t steps, gates;
  const bool reverse, resets_first;

 private:
  Parameters sequences_;
  Source source_{"recurrent.cu"};
};

// Whether all but the operand `strided` are row-major, and all but `lengths` have one float type.
bool suits(const Call& call, int lengths, int strided) {
  const DType dtype = call[0].dtype;
  for (int i = 0; i < int(call.operands.size()); ++i) {
    if (!call[i].present()) continue;
    if (call[i].dtype != (i == lengths ? DType::Int64 : dtype)) return false;
    if (i != strided && !call[i].is_row_major()) return false;
  }
  return is_float(dtype);
}

bool schedule_forward(Schedule& schedule, const Call& call) {
  enum { kY, kLastH, kLastC, kActivated, kExtra, kWeight, kBias, kH0, kC0, kLengths };
  if (!suits(call, kLengths, -1)) return false;
  Recurrence layer(schedule, call, call[kY], call[kWeight], call[kLengths]);
  const Value h = layer.start(call[kLastH], call[kH0]), u = layer.scratch(layer.gates);
  const Value reset = layer.resets_first ? layer.scratch(1) : Value::absent();
  layer.start(call[kLastC], call[kC0]);
  const Parameters arrays(call.values(kY, kWeight), u, call[kBias], reset);
  const Schedule::Step from_h = layer.multiply(u, h, 0, layer.gates - layer.resets_first);
  const Schedule::Step from_reset = layer.resets_first ? layer.multiply(u, reset, 2, 3) : nullptr;
  for (int64_t i = 0; i < layer.steps; ++i) {
    const int64_t t = layer.reverse ? layer.steps - 1 - i : i;
    schedule.add(from_h);
    if (layer.resets_first) {
      layer.launch("reset", arrays, t);
      schedule.add(from_reset);
    }
    layer.launch("forward", arrays, t);
  }
  return true;
}

bool schedule_backward(Schedule& schedule, const Call& call) {
  enum { kDgates, kDextra, kPrevious, kDh0, kDc0, kWeight, kH0, kC0, kLengths };
  enum { kDy = kLengths + 1, kDlastH, kDlastC, kY, kActivated, kExtra };
  if (!suits(call, kLengths, kDy)) return false;
  Recurrence layer(schedule, call, call[kY], call[kWeight], call[kLengths]);
  const Value dh = layer.start(call[kDh0], call[kDlastH]), du = layer.scratch(layer.gates);
  const Value dreset = layer.resets_first ? layer.scratch(1) : Value::absent(), dy = call[kDy];
  layer.start(call[kDc0], call[kDlastC]);
  const Parameters arrays(call.values(kDgates, kWeight), du, dreset, call[kH0], call[kC0],
                          call.values(kY, kExtra + 1), dy, dy.present() ? dy.strides : Dims(3));
  const Schedule::Step to_h = layer.pull_back(dh, du, 0, layer.gates - layer.resets_first, true);
  const Schedule::Step to_reset =
      layer.resets_first ? layer.pull_back(dreset, du, 2, 3, false) : nullptr;
  for (int64_t i = 0; i < layer.steps; ++i) {
    const int64_t t = layer.reverse ? i : layer.steps - 1 - i;
    layer.launch("backward", arrays, t);
    if (layer.resets_first) {
      schedule.add(to_reset);
      layer.launch("reset_backward", arrays, t);
    }
    schedule.add(to_h);
  }
  return true;
}

const Register forward("recurrent", schedule_forward);
const Register backward("recurrent_backward", schedule_backward);

}  // namespace tinyflux::cuda::recurrent
