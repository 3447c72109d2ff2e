#pragma once

// The examples' command line.

#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>

namespace example {

struct Options {
  std::string text = EXAMPLE_TEXT;
  std::string out = "evidence";
  std::string fault = "gemm";
  std::string nodes;  ///< Comma-separated names that the ranks pretend to run on, for fleet demos.
  int ranks = 4;
  int steps = 200;
  int faulty_rank = -1;
  int faulty_step = 120;
  int watch = 1;

  Options(int argc, char** argv) {
    for (int i = 1; i < argc; i += 2) {
      const std::string_view name = argv[i];
      if (i + 1 == argc) usage(name);
      const std::string_view value = argv[i + 1];
      if (name == "--text" || name == "--out" || name == "--fault" || name == "--nodes") {
        (name == "--text"    ? text
         : name == "--out"   ? out
         : name == "--fault" ? fault
                             : nodes) = value;
        continue;
      }
      int* number = name == "--ranks"         ? &ranks
                    : name == "--steps"       ? &steps
                    : name == "--faulty-rank" ? &faulty_rank
                    : name == "--faulty-step" ? &faulty_step
                    : name == "--watch"       ? &watch
                                              : nullptr;
      const char* end = argv[i + 1] + value.size();
      if (number == nullptr || std::from_chars(argv[i + 1], end, *number).ptr != end) usage(name);
    }
    if (ranks < 1 || ranks > 64) usage("--ranks");
    if (fault != "gemm" && fault != "optimizer") usage("--fault");
    if (faulty_rank >= ranks) usage("--faulty-rank");
  }

 private:
  [[noreturn]] static void usage(std::string_view bad) {
    if (bad != "--help")
      std::fprintf(stderr, "bad option or value: %s\n", std::string(bad).c_str());
    std::fputs(
        "options: --out DIR  --text FILE  --ranks 1..64  --steps N  --faulty-rank R  --faulty-step "
        "S  --fault gemm|optimizer  --watch 0|1  --nodes NAME,...\n",
        stderr);
    std::exit(bad == "--help" ? 0 : 2);
  }
};

}  // namespace example
