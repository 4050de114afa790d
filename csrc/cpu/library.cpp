#include "cpu/library.h"

namespace tinyflux::cpu {
namespace {

std::map<std::string, Prepare, std::less<>>& kernels() {
  static std::map<std::string, Prepare, std::less<>> registered;
  return registered;
}

Prepare find(const char* name) {
  auto found = kernels().find(name);
  return found == kernels().end() ? nullptr : found->second;
}

}  // namespace

Register::Register(const char* name, Prepare prepare) { kernels().emplace(name, prepare); }

}  // namespace tinyflux::cpu

tinyflux::CpuLibrary tinyflux_cpu_library = {nullptr, tinyflux::cpu::find};
