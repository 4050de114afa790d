// A compiled call: checks its guards, finds or allocates its memory, and runs its launches.
//
// Memory comes in numbered slots. `homes` gives each of the recording's buffers as (slot, start in
// bytes, dtype, device).
#include <bit>
#include <optional>

#include "bindings/guards.h"
#include "bindings/launch.h"
#include "bindings/recording.h"
#include "core/thread_pool.h"

namespace tinyflux::bindings {
namespace {

struct Slot {
  enum class Kind {
    Host,   // the recording's own numbers, or nothing
    Input,  // the storage of a guarded tensor, from that tensor's offset
    Fixed,  // a storage that the recording keeps
    Fresh,  // a new storage for each call, which Python gets to see
    Arena,  // bytes for each call's temporaries
  };
  Kind kind;
  bool written = false;
  size_t source = 0;  // Input: the register
  Span reach;         // Input: the elements used, relative to the offset
  py::object storage;
  int64_t size = 0;
  DType dtype = DType::UInt8;
  Device* device = nullptr;
};

struct View {
  View(py::handle description, const py::dict& homes, bool readonly = false) : readonly(readonly) {
    RecordedView view(description);
    py::object entry = homes[view.buffer()];
    Arguments home = items_of(entry);
    if (home.size() != 4) throw py::value_error("a home has four parts");
    layout = view.layout(to_dtype(home[2]));
    address = {to_integer(home[0]),
               to_integer(home[1]) + view.offset() * int64_t(itemsize(layout.dtype))};
    device = &to_device(home[3]);
  }

  Sequence::Address address;
  Layout layout;
  Device* device;
  bool readonly;
};

// Launches, or else a call into Python.
struct Segment {
  Device* device = nullptr;
  Sequence sequence;
  int64_t elements = 0;
  py::object function;
  std::vector<View> views;
};

// What one call holds while it runs.
struct Frame {
  Guards::Registers registers;
  std::vector<char*> bases;
  std::vector<py::object> storages;
  std::vector<std::unique_ptr<Block>> arenas;

  py::object tensor(const View& view) const {
    auto* base = reinterpret_cast<StorageObject*>(storages[view.address.base].ptr());
    int64_t bytes = static_cast<char*>(view.address.in(bases)) - base->storage.at(0);
    return new_view(base, view.layout, bytes / itemsize(view.layout.dtype), view.readonly);
  }
};

class Replay {
 public:
  explicit Replay(py::object guards)
      : guards_object_(guards), guards_(guards.cast<const Guards&>()) {}

  size_t add_input(size_t source, int64_t begin, int64_t end, bool written) {
    return add(
        {.kind = Slot::Kind::Input, .written = written, .source = source, .reach = {begin, end}});
  }
  size_t add_fixed(py::object storage, bool written) {
    if (Py_TYPE(storage.ptr()) != storage_type) throw py::type_error("expected a storage");
    return add({.kind = Slot::Kind::Fixed, .written = written, .storage = storage});
  }
  size_t add_fresh(int64_t size, py::handle dtype, py::handle device) {
    return add({.kind = Slot::Kind::Fresh,
                .size = size,
                .dtype = to_dtype(dtype.ptr()),
                .device = &to_device(device.ptr())});
  }
  size_t add_arena(int64_t bytes, py::handle device) {
    Device& home = to_device(device.ptr());
    arenas_[&home] = {int64_t(slots_.size()), bytes};
    return add({.kind = Slot::Kind::Arena, .size = bytes, .device = &home});
  }

  void add_launch(py::handle kernel, py::handle given, const py::dict& homes) {
    Arguments operands = items_of(given);
    Sequence::Step step;
    step.operands.reserve(operands.size());
    std::vector<View> views;
    views.reserve(operands.size());  // so that `refs` can point into it
    std::vector<OperandRef> refs;
    int64_t elements = 0;
    for (py::handle operand : operands) {
      if (PyTuple_Check(operand.ptr())) {
        const View& view = views.emplace_back(operand, homes);
        refs.push_back({&view.layout, Operand::Kind::Array});
        step.operands.push_back(view.address);
        elements += view.layout.size();
        continue;
      }
      Argument argument(operand.ptr());
      refs.push_back(argument.ref);
      if (operand.is_none()) {
        step.operands.push_back({kNothing, 0});
      } else {
        step.operands.push_back({kNumbers, int64_t(numbers_.size() * sizeof(int64_t))});
        numbers_.push_back(std::bit_cast<int64_t>(argument.number));
      }
    }
    Device& device = *views.at(0).device;
    Segment& segment = segment_for(device);
    segment.elements += elements;
    Launcher& launcher = to_kernel(kernel.ptr()).launcher;
    if (!(step.plan = launcher.plan(device, refs))) {
      throw std::logic_error(launcher.name + " declined a launch that was recorded");
    }
    // The workspace follows the temporaries in the arena.
    Sequence::Address workspace = segment.sequence.workspace = arenas_.at(&device);
    int64_t& size = slots_[workspace.base].size;
    size = std::max<int64_t>(size, workspace.offset + step.plan->workspace);
    segment.sequence.steps.push_back(std::move(step));
    elements_ = std::max(elements_, segment.elements);
  }

  void add_host_step(py::object function, py::sequence views, const py::dict& homes) {
    Segment& segment = segments_.emplace_back();
    segment.function = function;
    for (py::handle view : views) segment.views.emplace_back(view, homes);
  }

  void add_guarded_result(size_t source) { results_.emplace_back(std::nullopt, source); }
  void add_result(py::handle view, bool readonly, const py::dict& homes) {
    results_.emplace_back(View(view, homes, readonly), 0);
  }

  py::object run(py::handle args, py::handle options) {
    Frame frame;
    if (threads_ != thread_count() ||
        guards_.check(args.ptr(), options.ptr(), frame.registers) >= 0 || !bind(frame)) {
      return py::none();
    }
    announce_writes(frame);
    for (const Segment& segment : segments_) {
      if (&segment != &segments_.front() && PyErr_CheckSignals() < 0) throw py::error_already_set();
      run(segment, frame);
    }
    py::list results(results_.size());
    for (size_t i = 0; i < results_.size(); ++i) {
      auto& [view, source] = results_[i];
      PyList_SET_ITEM(results.ptr(), i,
                      (view ? frame.tensor(*view) : frame.registers.at(source)).release().ptr());
    }
    return results;
  }

  int traverse(visitproc visit, void* arg) const {
    Py_VISIT(guards_object_.ptr());
    for (const Segment& segment : segments_) Py_VISIT(segment.function.ptr());
    return 0;
  }

 private:
  static constexpr int64_t kNothing = 0, kNumbers = 1;

  // The CPU's launches are cut into segments of tens of milliseconds, to look for Ctrl-C between.
  static constexpr int64_t kSegmentElements = 1 << 24;
  static constexpr size_t kSegmentSteps = 1 << 15;

  size_t add(Slot slot) {
    slots_.push_back(std::move(slot));
    return slots_.size() - 1;
  }

  Segment& segment_for(Device& device) {
    if (!segments_.empty() && segments_.back().device == &device) {
      Segment& last = segments_.back();
      bool full = last.elements > kSegmentElements || last.sequence.steps.size() > kSegmentSteps;
      if (!full || &device != &cpu_device()) return last;
    }
    segments_.emplace_back().device = &device;
    return segments_.back();
  }

  // False if an input lies too near the end of its storage for what was recorded.
  bool bind(Frame& frame) {
    frame.bases.resize(slots_.size());
    frame.storages.resize(slots_.size());
    frame.bases[kNumbers] = reinterpret_cast<char*>(numbers_.data());
    for (size_t i = 0; i < slots_.size(); ++i) {
      const Slot& slot = slots_[i];
      if (slot.kind == Slot::Kind::Input) {
        const ArrayObject& input = *as_array(frame.registers[slot.source].ptr());
        if (input.offset + slot.reach.begin < 0 || input.offset + slot.reach.end > input.capacity)
          return false;
        frame.storages[i] = borrow(input.base);
        frame.bases[i] = input.data();
      } else if (slot.kind == Slot::Kind::Arena) {
        frame.bases[i] =
            frame.arenas.emplace_back(std::make_unique<Block>(*slot.device, slot.size))->data();
      } else if (slot.kind != Slot::Kind::Host) {
        frame.storages[i] =
            slot.storage ? slot.storage : new_storage(*slot.device, slot.dtype, slot.size);
        frame.bases[i] = reinterpret_cast<StorageObject*>(frame.storages[i].ptr())->storage.at(0);
      }
    }
    return true;
  }

  void announce_writes(const Frame& frame) const {
    for (size_t i = 0; i < slots_.size(); ++i) {
      if (!slots_[i].written) continue;
      auto* base = reinterpret_cast<StorageObject*>(frame.storages[i].ptr());
      ++base->version;
      if (!base->journal) continue;
      py::object whole = new_view(base, {base->storage.dtype, {base->storage.size}, {1}}, 0, false);
      announce_write(*as_array(whole.ptr()));
    }
  }

  void run(const Segment& segment, const Frame& frame) const {
    if (segment.function) {
      py::tuple tensors(segment.views.size());
      for (size_t i = 0; i < segment.views.size(); ++i) tensors[i] = frame.tensor(segment.views[i]);
      segment.function(*tensors);
      return;
    }
    std::optional<py::gil_scoped_release> unlocked;
    if (elements_ >= kLongKernelElements) unlocked.emplace();
    segment.device->replay(segment.sequence, frame.bases);
  }

  py::object guards_object_;
  const Guards& guards_;
  int threads_ = thread_count();
  std::vector<Slot> slots_{{Slot::Kind::Host}, {Slot::Kind::Host}};
  std::map<Device*, Sequence::Address> arenas_;  // where each one's workspace starts
  std::vector<int64_t> numbers_;
  std::vector<Segment> segments_;
  int64_t elements_ = 0;                                         // in the longest segment
  std::vector<std::pair<std::optional<View>, size_t>> results_;  // a view, or else a register
};

}  // namespace

void bind_replay(py::module_& module) {
  bind_recording(module);
  py::class_<Replay>(module, "Replay", collectable<Replay>())
      .def(py::init<py::object>())
      .def("add_input", &Replay::add_input)
      .def("add_fixed", &Replay::add_fixed)
      .def("add_fresh", &Replay::add_fresh)
      .def("add_arena", &Replay::add_arena)
      .def("add_launch", &Replay::add_launch)
      .def("add_host_step", &Replay::add_host_step)
      .def("add_guarded_result", &Replay::add_guarded_result)
      .def("add_result", &Replay::add_result)
      .def("run", py::overload_cast<py::handle, py::handle>(&Replay::run));
}

}  // namespace tinyflux::bindings
