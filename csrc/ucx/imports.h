// Changes which function a loaded library calls for a name that it imports from another.
#pragma once

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <span>
#include <stdexcept>
#include <system_error>

namespace pdxfer {

// A library calls an imported function through a slot that the dynamic linker fills, and its table
// of relocations says which slot has which name. Other libraries have slots of their own.
class Imports {
 public:
  // The library is the one that defines `function`. A name would not do, since the bundled UCX has
  // names of its own, and the usual ones may belong to another UCX in the process.
  template <class Function>
  explicit Imports(Function* function) {
    Dl_info library;
    if (!dladdr(reinterpret_cast<void*>(function), &library) ||
        !(handle_ = dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD)) ||
        dlinfo(handle_, RTLD_DI_LINKMAP, &map_)) {
      throw std::runtime_error("UCX's libraries are not loaded");
    }
  }

  // Stores the function of that name in `original`, and has the library call `replacement` in its
  // place. Does nothing to a library that does not import the name.
  template <class Function>
  void redirect(const char* name, Function* replacement, Function*& original) const {
    original = reinterpret_cast<Function*>(dlsym(handle_, name));
    const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(entry(DT_SYMTAB));
    const auto* names = reinterpret_cast<const char*>(entry(DT_STRTAB));
    for (const auto table :
         {relocations(DT_JMPREL, DT_PLTRELSZ), relocations(DT_RELA, DT_RELASZ)}) {
      for (const ElfW(Rela) & relocation : table) {
        if (std::strcmp(names + symbols[ELF64_R_SYM(relocation.r_info)].st_name, name) == 0) {
          *writable<Function*>(map_->l_addr + relocation.r_offset) = replacement;
        }
      }
    }
  }

 private:
  uintptr_t entry(ElfW(Sxword) tag) const {
    for (const ElfW(Dyn)* one = map_->l_ld; one->d_tag != DT_NULL; ++one) {
      if (one->d_tag == tag) return one->d_un.d_ptr;
    }
    return 0;
  }

  std::span<const ElfW(Rela)> relocations(ElfW(Sxword) start, ElfW(Sxword) size) const {
    return {reinterpret_cast<const ElfW(Rela)*>(entry(start)), entry(size) / sizeof(ElfW(Rela))};
  }

  // A library that was linked with `-z now` has its slots on a read-only page.
  template <class T>
  static T* writable(uintptr_t address) {
    const uintptr_t page = sysconf(_SC_PAGESIZE);
    if (mprotect(reinterpret_cast<void*>(address & -page), page, PROT_READ | PROT_WRITE)) {
      throw std::system_error(errno, std::generic_category(), "mprotect");
    }
    return reinterpret_cast<T*>(address);
  }

  void* handle_ = nullptr;
  link_map* map_ = nullptr;
};

}  // namespace pdxfer
