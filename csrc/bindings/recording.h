// The parts of a recording, as tinyflux/compiler/recording.py defines them.
#pragma once

#include "bindings/native.h"
#include "bindings/objects.h"

namespace tinyflux::bindings {

// Reads a `View`, which must outlive it.
class RecordedView {
 public:
  explicit RecordedView(py::handle view) : parts_(items_of(view)) {
    if (parts_.size() != 6) throw py::value_error("a view has six parts");
  }

  PyObject* buffer() const { return parts_[0]; }
  int64_t offset() const { return to_integer(parts_[1]); }
  Layout layout(DType dtype) const { return {dtype, to_dims(parts_[2]), to_dims(parts_[3])}; }
  Span span() const { return {to_integer(parts_[4]), to_integer(parts_[5])}; }

 private:
  Arguments parts_;
};

void bind_recording(py::module_& module);

}  // namespace tinyflux::bindings
