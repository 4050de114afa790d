#include "bindings/objects.h"
#include "core/views.h"

namespace tinyflux::bindings {

py::object basic_index(ArrayObject& self, Arguments args) {
  Arguments key = args;
  if (PyTuple_Check(args[0])) {
    key = {PySequence_Fast_ITEMS(args[0]), size_t(PyTuple_GET_SIZE(args[0]))};
  }
  const Layout& from = self.layout;
  int indexed = 0, ellipses = 0;
  for (PyObject* item : key) {
    if (PyLong_CheckExact(item) || PySlice_Check(item)) {
      ++indexed;
    } else if (item == Py_Ellipsis) {
      ++ellipses;
    } else if (item != Py_None) {
      return py::none();
    }
  }
  if (ellipses > 1) throw py::index_error("an index can have only one ellipsis ('...')");
  if (indexed > from.ndim()) {
    throw py::index_error("too many indices: " + std::to_string(indexed) +
                          " for a tensor of shape " + from.shape.str());
  }

  Layout to;
  int64_t offset = self.offset;
  int axis = 0;
  auto add_axis = [&](int64_t size, int64_t stride) {
    to.shape.push_back(size);
    to.strides.push_back(stride);
  };
  auto keep_axes = [&](int end) {
    for (; axis < end; ++axis) add_axis(from.shape[axis], from.strides[axis]);
  };
  for (PyObject* item : key) {
    if (item == Py_None) {
      add_axis(1, 0);
    } else if (item == Py_Ellipsis) {
      keep_axes(axis + from.ndim() - indexed);
    } else if (PySlice_Check(item)) {
      Py_ssize_t start, stop, step;
      if (PySlice_Unpack(item, &start, &stop, &step) < 0) throw py::error_already_set();
      int64_t size = PySlice_AdjustIndices(from.shape[axis], &start, &stop, step);
      offset += start * from.strides[axis];
      add_axis(size, from.strides[axis++] * (size > 1 ? step : 1));
    } else {
      int64_t index = PyNumber_AsSsize_t(item, nullptr), size = from.shape[axis];
      if (index < -size || index >= size) throw index_error(index, axis, size);
      offset += (index < 0 ? index + size : index) * from.strides[axis++];
    }
  }
  keep_axes(from.ndim());
  if (to.ndim() > kMaxDims) throw py::index_error("a tensor has at most 64 axes");
  return new_view(self.base, to, offset, self.readonly);
}

}  // namespace tinyflux::bindings
