// Scaled dot-product attention that never stores the scores.
//
//   attention           out, lse,             q, k, v, mask, bias, length, state, scale, keep
//   attention_backward  dq, dk, dv, dbias,    q, k, v, mask, bias, length, state, scale, keep,
//                       dout, out, lse
//
//   q, dq       (N, H, Tq, D)
//   k, dk       (N, G, Tk, D). G divides H, and query head h uses head h / (H / G).
//   v, dv       (N, G, Tk, Dv)
//   out, dout   (N, H, Tq, Dv)
//   lse         (N, H, Tq), row-major: the natural logarithm of each row's sum of exp(score), or
//               +infinity for a row that sees no key. float64 if q is, and otherwise float32.
//   mask        bool (N, H, Tq, Tk), or absent. True means attend.
//   bias        (N, H, Tq, Tk), or absent.
//   dbias       row-major, or absent. Four axes, each as in `bias` or of size 1 to be summed over.
//   length      int64 (N), or absent for Tk: how many keys count, clamped to 0 to Tk. The others
//               are never read, cost nothing, and get zero gradients.
//   state       two adjacent int64 as for `random`, only read; or absent for no dropout.
//   scale, keep immediates. `keep` is the probability that dropout keeps a weight.
//
// Float arrays share one dtype, apart from `lse`. The last axes of q, k, v, out and their gradients
// have stride 1. Every other stride is free, and is zero where an input is broadcast. Outputs are
// written whole and never added to. Any size may be zero.
//
// Query i sees key j if j < length, the mask allows it, and, with the attribute "causal",
// j <= i + length - Tq. Its weights are the softmax of scale q.k + bias over the keys that it sees.
// If it sees none, or all score -infinity, its weights, output and gradients are zero. Dropout
// keeps the weights for which `random` draws a true bernoulli(keep) in a row-major (N, H, Tq, Tk)
// array, and divides them by `keep` unless that is zero.
//
//   cache_positions     positions, length
//
// Fills the int64 vector `positions` with length, length + 1, ..., for an int64 `length` with no
// axes. Throws `invalid_argument` unless they all lie from 0 up to the attribute "capacity".
#include "cpu/library.h"

namespace tinyflux::cpu {
namespace {

class CachePositions final : public Plan {
 public:
  explicit CachePositions(const Request& request)
      : count_(request[0].size()), capacity_(request.integer("capacity")) {}

  void run(const Launch& launch) const override {
    const int64_t length = *launch.get<int64_t>(1);
    if (length < 0 || length > capacity_ - count_) {
      throw std::invalid_argument("the attention cache holds " + std::to_string(length) +
                                  " of at most " + std::to_string(capacity_) +
                                  " positions, and has no room for " + std::to_string(count_) +
                                  " more. Make it with a larger max_len, or reset() it.");
    }
    std::iota(launch.get<int64_t>(0), launch.get<int64_t>(0) + count_, length);
  }

 private:
  int64_t count_, capacity_;
};

PlanPtr prepare_positions(const Request& request) {
  if (request[1].dtype != DType::Int64 || request[1].size() != 1) return nullptr;
  return std::make_unique<CachePositions>(request);
}

PlanPtr decline(const Request&) { return nullptr; }

const Register forward("attention", decline), backward("attention_backward", decline),
    positions("cache_positions", prepare_positions);

}  // namespace
}  // namespace tinyflux::cpu
