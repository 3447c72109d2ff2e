#pragma once

// Finds the NCCL functions that the process uses and the shim does not know. A call to one passes
// the shim by without a trace, so its import is the only sign of it.

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace sdcwatch::preload {

/// Whether the name is of a family of functions that, as of NCCL 2.32, send no data of the job's.
inline bool sends_no_data(std::string_view name) {
  constexpr std::string_view kFamilies[] = {"ncclComm",       "ncclDevCommDestroy",
                                            "ncclGet",        "ncclGin",
                                            "ncclLL",         "ncclLsa",
                                            "ncclMem",        "ncclParam",
                                            "ncclResetDebug", "ncclSet",
                                            "ncclSignal",     "ncclTeam",
                                            "ncclWaitSignal", "ncclWin"};
  return std::ranges::any_of(kFamilies,
                             [&](std::string_view family) { return name.starts_with(family); });
}

/// Appends the names that start with `nccl` and that a loaded object takes from another.
inline void add_nccl_imports(const dl_phdr_info& object, std::vector<std::string>& names) {
  ElfW(Addr) entries[DT_NUM] = {};
  // NOLINTBEGIN(performance-no-int-to-ptr): ELF gives addresses as numbers.
  for (const ElfW(Phdr) & segment : std::span(object.dlpi_phdr, object.dlpi_phnum)) {
    if (segment.p_type != PT_DYNAMIC) continue;
    for (const auto* entry = reinterpret_cast<const ElfW(Dyn)*>(object.dlpi_addr + segment.p_vaddr);
         entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag > 0 && entry->d_tag < DT_NUM) entries[entry->d_tag] = entry->d_un.d_ptr;
    }
  }
  // The loader has made these addresses absolute, unless it could not write to the section.
  const auto address = [&](int tag) {
    return entries[tag] + (entries[tag] < object.dlpi_addr ? object.dlpi_addr : 0);
  };
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(address(DT_SYMTAB));
  const auto* strings = reinterpret_cast<const char*>(address(DT_STRTAB));
  for (const auto& [table, bytes] :
       {std::pair(DT_JMPREL, DT_PLTRELSZ), std::pair(DT_RELA, DT_RELASZ)}) {
    for (const ElfW(Rela) & use : std::span(reinterpret_cast<const ElfW(Rela)*>(address(table)),
                                            entries[bytes] / sizeof(ElfW(Rela)))) {
      const ElfW(Sym) & symbol = symbols[ELF64_R_SYM(use.r_info)];
      if (symbol.st_shndx == SHN_UNDEF &&
          std::string_view(strings + symbol.st_name).starts_with("nccl"))
        names.emplace_back(strings + symbol.st_name);
    }
  }
  // NOLINTEND(performance-no-int-to-ptr)
}

/// The first such function among the loaded objects' imports, or an empty string.
inline std::string unknown_nccl_import() {
  std::vector<std::string> names;
  dl_iterate_phdr(
      [](dl_phdr_info* object, std::size_t /*size*/, void* list) {
        add_nccl_imports(*object, *static_cast<std::vector<std::string>*>(list));
        return 0;
      },
      &names);
  Dl_info shim{};
  dladdr(reinterpret_cast<void*>(unknown_nccl_import), &shim);
  void* self = dlopen(shim.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  const auto unknown = std::ranges::find_if(names, [&](const std::string& name) {
    return !sends_no_data(name) && dlsym(self, name.c_str()) == nullptr;
  });
  return unknown != names.end() ? *unknown : "";
}

}  // namespace sdcwatch::preload
