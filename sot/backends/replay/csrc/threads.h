// Divide work among torch's own OpenMP threads.
//
// `at::parallel_for` is inline, and would bind to the compiler's OpenMP library, which need not be
// torch's. Every such library has GNU's entry point, so it is looked up among torch's dependencies.

#pragma once

#include <ATen/Parallel.h>
#include <dlfcn.h>

#include <algorithm>
#include <atomic>

namespace dy2st {

using Fork = void (*)(void (*)(void*), void*, unsigned, unsigned);

Fork find_fork() {
  Dl_info torch;
  if (!dladdr(reinterpret_cast<void*>(&at::get_num_threads), &torch)) return nullptr;
  void* library = dlopen(torch.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  return library ? reinterpret_cast<Fork>(dlsym(library, "GOMP_parallel")) : nullptr;
}

// Calls `work(begin, end)` on parts of [0, count), each of about `grain` or more. It must not throw.
template <class Work>
void in_parallel(int64_t count, int64_t grain, const Work& work) {
  if (count < 2 * grain) return work(0, count);
  static const Fork fork = find_fork();
  const int threads = at::get_num_threads();
  const int64_t parts = std::min<int64_t>(threads, count / grain);
  if (parts < 2 || !fork) return work(0, count);
  struct Shared {
    const Work& work;
    int64_t count, parts;
    std::atomic<int64_t> next = 0;
  } shared{work, count, parts};
  const auto run = [](void* data) {
    auto& [work, count, parts, next] = *static_cast<Shared*>(data);
    for (int64_t part; (part = next++) < parts;) work(count * part / parts, count * (part + 1) / parts);
  };
  fork(run, &shared, threads, 0);  // a smaller team would make OpenMP end the spare threads
}

}  // namespace dy2st
