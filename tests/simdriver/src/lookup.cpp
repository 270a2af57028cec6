// What can be asked before cuInit: the driver's version, its functions, and the names of its errors.
#include <dlfcn.h>

#include <string>

#include "core.h"

using namespace sim;

namespace sim {
namespace {

struct Named {
  int number;
  const char* name;
};

struct Placeholder {
  int since;
  const char* name;
  void (*function)();
};

// These lists are generated: from the text files of the same names, and from the header.
#define ROW(name, number) {number, name},
constexpr Named kExports[] = {
#include "exports.inc"
};
constexpr Named kErrors[] = {
#include "errors.inc"
};
#undef ROW
#define ROW(name, since) {since, name, [] { die("%s is not simulated", name); }},
constexpr Placeholder kPlaceholders[] = {
#include "unsimulated.inc"
};
#undef ROW

void* own_symbol(const char* symbol) {
  static void* const library = [] {
    Dl_info self;
    dladdr((void*)own_symbol, &self);
    return dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  }();
  return dlsym(library, symbol);
}

const char* error_name(int code) {
  for (const Named& error : kErrors) {
    if (error.number == code) return error.name;
  }
  return nullptr;
}

}  // namespace
}  // namespace sim

API cuDriverGetVersion(int* version) {
  ENTER_AS(Need::kNothing);
  REQUIRE(version);
  *version = driver_version;
  return CUDA_SUCCESS;
}

API cuGetErrorName(CUresult code, const char** name) {
  ENTER_AS(Need::kNothing);
  REQUIRE(name && (*name = error_name(code)));
  return CUDA_SUCCESS;
}

API cuGetErrorString(CUresult code, const char** text) {
  ENTER_AS(Need::kNothing);
  REQUIRE(text && (*text = error_name(code)));
  static auto& texts = *new std::map<int, std::string>;
  std::string& words = texts[code];
  if (words.empty()) {
    words = code ? *text + strlen("CUDA_ERROR_") : "no error";
    for (char& letter : words) letter = letter == '_' ? ' ' : tolower(letter);
  }
  *text = words.c_str();
  return CUDA_SUCCESS;
}

// Gives the newest variant that existed in `version`, which may not be the one that a header's name means.
API cuGetProcAddress_v2(const char* name, void** function, int version, cuuint64_t flags,
                        CUdriverProcAddressQueryResult* result) {
  const char* chosen = nullptr;
  {
    ENTER_AS(Need::kNothing);
    REQUIRE(name && function);
    if (flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) die("the _ptsz variants are not simulated");
    *function = nullptr;
    if (result) *result = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    REQUIRE(version <= driver_version);
    for (auto [since, symbol] : kExports) {
      std::string_view candidate = symbol;
      if (candidate.substr(0, candidate.find('_')) != name || since > driver_version) continue;
      if (since <= version) chosen = symbol;
      if (result) *result = chosen ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
    }
    for (const Placeholder& placeholder : kPlaceholders) {
      if (strcmp(placeholder.name, name) || placeholder.since > version) continue;
      *function = (void*)placeholder.function;
      if (result) *result = CU_GET_PROC_ADDRESS_SUCCESS;
    }
  }
  if (chosen) *function = own_symbol(chosen);  // the loader's lock must not be taken under ours
  return CUDA_SUCCESS;
}
