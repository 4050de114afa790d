// NVIDIA's libraries are loaded at run time, so that the extension imports without them. Each
// function keeps the type that its header gives it.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace tinyflux::cuda {

inline void* open_library(const std::string& path) {
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle) throw std::runtime_error(dlerror());
  return handle;
}

inline void* find_symbol(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (!symbol) throw std::runtime_error(dlerror());
  return symbol;
}

}  // namespace tinyflux::cuda

// Declares a pointer to `function` in a struct that has a `library`. The headers rename functions
// with macros, as cuMemAlloc to cuMemAlloc_v2, so the name is expanded before it is quoted.
#define TINYFLUX_IMPORT_AS(function, type) \
  type function = reinterpret_cast<type>(find_symbol(library, TINYFLUX_QUOTE(function)))
#define TINYFLUX_IMPORT(function) TINYFLUX_IMPORT_AS(function, decltype(&::function))
#define TINYFLUX_QUOTE(name) #name
