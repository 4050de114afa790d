#include "cpu/interpreter.h"

#include "core/elements.h"

namespace tinyflux::cpu {
namespace {

template <class T>
bool holds(DType dtype) {
  return visit_dtype(dtype, []<class Stored>(Stored) { return std::is_same_v<T, Stored>; });
}

}  // namespace

template <class T>
Interpreter<T>::Interpreter(const Request& request, const Program& program, const Loop& rows,
                            const Loop& columns)
    : program_(program), outputs_(int(program.results.size())), uniform_(program.values(), true) {
  for (int i = 0; i < int(request.operands.size()); ++i) {
    Pitch pitch{rows.steps[i], columns.steps[i]};
    bool native = holds<T>(request[i].dtype) && pitch.column == sizeof(T);
    ports_.push_back({TileAccess<T>::of(request[i].dtype), pitch, native});
    if (i >= outputs_) uniform_[i - outputs_] = pitch.row == 0 && pitch.column == 0;
  }
  int value = program.first_step();
  for (const Program::Step& step : program.steps) {
    if (!functions_.emplace_back(step_function<T>(step.opcode))) {
      throw std::invalid_argument(std::string(kOperators[int(step.opcode)].name) +
                                  " is not defined for this dtype");
    }
    auto [a, b, c] = step.arguments;
    uniform_[value++] = uniform_[a] && uniform_[b] && uniform_[c];
  }
  assign_buffers();
}

// A value's buffer is reused after its last reader, so that long programs stay in cache too.
template <class T>
void Interpreter<T>::assign_buffers() {
  int values = program_.values(), first = program_.first_step();
  std::vector<int> last_use(values, 0), slot(values), spare;
  for (int v = first; v < values; ++v) {
    for (int argument : program_.steps[v - first].arguments) last_use[argument] = v;
  }
  for (int result : program_.results) last_use[result] = values;

  int slots = 0, vectors = 0;
  for (int v = 0; v < values; ++v) {
    if (v >= first) {
      for (int argument : program_.steps[v - first].arguments) {
        if (last_use[argument] != v || uniform_[argument]) continue;
        spare.push_back(slot[argument]);
        last_use[argument] = 0;
      }
    }
    if (uniform_[v]) {
      slot[v] = vectors++;
    } else if (spare.empty()) {
      slot[v] = slots++;
    } else {
      slot[v] = spare.back();
      spare.pop_back();
    }
  }

  constexpr int64_t kCached = 32 * 1024 / sizeof(T);
  capacity_ =
      std::min<int64_t>(kLargestTile, std::bit_floor(uint64_t(kCached / std::max(slots, 1))));
  for (int v = 0; v < values; ++v) {
    offsets_.push_back(uniform_[v] ? slot[v] * kLanes<T>
                                   : vectors * kLanes<T> + slot[v] * capacity_);
  }
}

template <class T>
int64_t Interpreter<T>::cost() const {
  int64_t total = ports_.size();
  for (const Program::Step& step : program_.steps) total += step.opcode >= Opcode::sqrt ? 4 : 1;
  return total * sizeof(T) / 8 + 1;
}

template <class T>
void Interpreter<T>::begin(Frame& frame) const {
  for (int v = program_.inputs; v < program_.first_step(); ++v) {
    store(buffer(frame, v), splat(program_.constant<T>(v - program_.inputs)));
    frame.values[v] = {buffer(frame, v), 0};
  }
}

// If `last` is given, the final step writes there instead of to its buffer.
template <class T>
void Interpreter<T>::run(Frame& frame, char* const* pointers, Tile tile, T* last) const {
  int64_t padded = (tile.size() + kLanes<T> - 1) / kLanes<T> * kLanes<T>;
  for (int v = 0; v < program_.inputs; ++v) {
    const Port& port = ports_[outputs_ + v];
    const char* memory = pointers[outputs_ + v];
    T* own = buffer(frame, v);
    if (uniform_[v]) {
      port.access.load(own, memory, port.pitch, {1, kLanes<T>});
      frame.values[v] = {own, 0};
    } else if (port.is_dense(tile)) {
      frame.values[v] = {reinterpret_cast<const T*>(memory), -1};
    } else {
      store(own + padded - kLanes<T>, splat(T(1)));  // Stale padding could be slow to compute on.
      port.access.load(own, memory, port.pitch, tile);
      frame.values[v] = {own, -1};
    }
  }
  int steps = int(functions_.size());
  for (int i = 0, v = program_.first_step(); i < steps; ++i, ++v) {
    bool direct = last && i == steps - 1, whole = direct || !uniform_[v];
    T* out = direct ? last : buffer(frame, v);
    functions_[i](out, frame.values, program_.steps[i].arguments.data(),
                  whole ? padded : kLanes<T>);
    frame.values[v] = {out, whole ? -1 : 0};
  }
}

// Of several results each is a step of its own, so no store can change what a later store reads.
template <class T>
void Interpreter<T>::map(Frame& frame, char* const* pointers, Tile tile, bool streams) const {
  int direct = -1;
  for (int i = 0; i < outputs_ && !functions_.empty() && !streams; ++i) {
    if (program_.results[i] == program_.values() - 1 && ports_[i].is_dense(tile)) direct = i;
  }
  run(frame, pointers, tile, direct < 0 ? nullptr : reinterpret_cast<T*>(pointers[direct]));
  for (int i = 0; i < outputs_; ++i) {
    if (i == direct) continue;
    const Port& port = ports_[i];
    const T* result = expand(frame, frame.values[program_.results[i]], tile);
    if (streams && port.is_contiguous(tile)) {
      stream(pointers[i], reinterpret_cast<const char*>(result), tile.size() * sizeof(T));
    } else {
      port.access.store(result, pointers[i], port.pitch, tile);
    }
  }
}

template <class T>
const T* Interpreter<T>::evaluate(Frame& frame, char* const* pointers, Tile tile) const {
  run(frame, pointers, tile, nullptr);
  return expand(frame, frame.values[program_.results[0]], tile);
}

template <class T>
const T* Interpreter<T>::expand(Frame& frame, Source<T> value, Tile tile) const {
  if (value.mask) return value.data;
  std::fill_n(frame.repeated, tile.size(), *value.data);
  return frame.repeated;
}

template class Interpreter<float>;
template class Interpreter<double>;
template class Interpreter<int64_t>;
template class Interpreter<int32_t>;
template class Interpreter<uint8_t>;

}  // namespace tinyflux::cpu
