// `sdcwatch _store`: the Python package's way to the courier.

#include <sdcwatch/detail/fmt.hpp>

#include "commands.hpp"
#include "store/evidence.hpp"

namespace sdcwatch::cli {

int store_command(const StoreArguments& arguments) {
  if (arguments.verb == "start") {
    Evidence(arguments.url).start_courier();
  } else if (arguments.verb == "flush") {
    Evidence(arguments.url).sync();
  } else {
    const Evidence part = Evidence::around(arguments.url);
    if (arguments.verb != "path") part.transfer(arguments.verb);
    fmt::print("{}", part.path());
  }
  return kClean;
}

}  // namespace sdcwatch::cli
