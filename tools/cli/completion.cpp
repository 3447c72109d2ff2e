// `sdcwatch completion`. Its scripts call the hidden command `_complete`, which walks the parser's
// own tree of commands, so they never go out of date.

#include "common/failure_modes.hpp"
#include "common/terminal.hpp"
#include "common/text_file.hpp"
#include "options.hpp"

namespace sdcwatch::cli {
namespace {

constexpr const char* kBash = R"(_sdcwatch() {
  mapfile -t COMPREPLY < <("$1" _complete "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)
}
complete -o default -F _sdcwatch sdcwatch
)";

constexpr const char* kZsh = R"sh(_sdcwatch() {
  local -a found=(${(f)"$("$words[1]" _complete "${(@)words[2,CURRENT]}" 2>/dev/null)"})
  if (( $#found )); then compadd -a found; else _files; fi
}
compdef _sdcwatch sdcwatch
)sh";

constexpr const char* kFish = R"(function __sdcwatch_words
    set -l words (commandline -opc)
    set -l current (commandline -ct)
    set -e words[1]
    sdcwatch _complete $words "$current" 2>/dev/null
end
complete -c sdcwatch -n 'count (__sdcwatch_words) >/dev/null' -f -a '(__sdcwatch_words)'
)";

/// CLI11 writes an option's choices into the name of its type.
void add_choices(const CLI::Option& option, std::vector<std::string>& found) {
  const std::string type = option.get_type_name();
  const std::size_t brace = type.find(":{");
  if (brace == std::string::npos) return;
  for (const std::string_view choice : split(std::string_view(type).substr(brace + 2), ",}"))
    found.emplace_back(choice);
}

struct CompletionArguments {
  std::string shell;
  bool json = false;
};

int completion_command(const CompletionArguments& arguments) {
  const char* script = arguments.shell == "bash" ? kBash : arguments.shell == "zsh" ? kZsh : kFish;
  print_answer(arguments.json, {{"format", 1}, {"shell", arguments.shell}, {"script", script}},
               script);
  return kClean;
}

}  // namespace

// If this prints nothing, the shell offers the names of files.
void print_completions(const CLI::App& app, const std::vector<std::string>& words) {
  const auto is_listed = [](const CLI::App* command) {
    return !command->get_name().empty() && !command->get_group().empty();
  };
  const std::string last = words.empty() ? "" : words.back();
  const CLI::App* command = &app;
  const CLI::Option* awaiting = nullptr;  // The option whose value is the next word.
  for (std::size_t i = 0; i + 1 < words.size(); ++i) {
    if (words[i] == "--") return;
    if (words[i] == "=" || std::exchange(awaiting, nullptr) != nullptr) continue;
    for (const CLI::App* inner : command->get_subcommands(is_listed))
      command = inner->get_name() == words[i] ? inner : command;
    if (words[i].starts_with('-')) awaiting = command->get_option_no_throw(words[i]);
    if (awaiting != nullptr && awaiting->get_items_expected_max() == 0) awaiting = nullptr;
  }
  std::vector<const CLI::Option*> options = command->get_options();
  std::vector<std::string> found;
  for (const CLI::App* inner : command->get_subcommands([](const CLI::App*) { return true; })) {
    if (inner->get_name().empty())
      std::ranges::copy(inner->get_options(), std::back_inserter(options));
    if (awaiting == nullptr && is_listed(inner)) found.push_back(inner->get_name());
  }
  for (const CLI::Option* option : options) {
    if (awaiting != nullptr ? option == awaiting : option->get_positional())
      add_choices(*option, found);
    if (awaiting != nullptr || !last.starts_with('-')) continue;
    for (const std::string& name : option->get_lnames()) found.push_back("--" + name);
  }
  if (awaiting == nullptr && command->get_name() == "runbook")
    found.insert(found.end(), std::begin(kFailureModes), std::end(kFailureModes));
  for (const std::string& word : found) {
    if (word.starts_with(last)) std::puts(word.c_str());
  }
}

void add_completion_command(CLI::App& app, Dispatcher& dispatcher) {
  CLI::App* command =
      add_command(app, "completion", "Print a shell's script for tab completion",
                  "source <(sdcwatch completion bash)", "0 printed, 2 no such shell");
  CompletionArguments& arguments = dispatcher.bind(command, completion_command);
  add_choice(*command, "SHELL", arguments.shell, "The shell", {"bash", "zsh", "fish"})->required();
  command->add_flag("--json", arguments.json, "Print JSON");
}

}  // namespace sdcwatch::cli
