// The table through which the core and a CPU kernel library see each other.
//
// The kernels are built once per instruction set, each build into its own shared library. Linked
// together, the copies of an inline function would merge, and AVX2 code could reach the baseline.
#pragma once

#include "core/kernel.h"

namespace tinyflux {

using ChunkFunction = void (*)(void* context, int64_t chunk, int worker);
using ParallelFor = void (*)(int64_t chunks, int workers, ChunkFunction, void* context);

struct CpuLibrary {
  ParallelFor parallel_for;           // filled in by the core
  Prepare (*find)(const char* name);  // null for an unknown kernel
};

inline constexpr char kCpuLibrarySymbol[] = "tinyflux_cpu_library";

}  // namespace tinyflux
