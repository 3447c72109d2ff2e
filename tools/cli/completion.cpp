#include "completion.hpp"

#include "common/failure_modes.hpp"
#include "common/terminal.hpp"
#include "common/text_file.hpp"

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

/// For the last of `words`. With none, the shell offers the names of files.
std::vector<std::string> completions(const CLI::App& app, const std::vector<std::string>& words) {
  const auto is_listed = [](const CLI::App* command) {
    return !command->get_name().empty() && !command->get_group().empty();
  };
  const std::string last = words.empty() ? "" : words.back();
  const CLI::App* command = &app;
  const CLI::Option* awaiting = nullptr;  // Its value comes next.
  for (std::size_t i = 0; i + 1 < words.size(); ++i) {
    if (words[i] == "--") return {};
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
    found.insert(found.end(), std::begin(kModes), std::end(kModes));
  std::erase_if(found, [&](const std::string& word) { return !word.starts_with(last); });
  return found;
}

}  // namespace

CompletionCommand::CompletionCommand(CLI::App& app) : app_(app) {
  CLI::App* command =
      app.add_subcommand("completion", "Print the script that a shell completes with");
  command->add_option("SHELL", shell_, "The shell")
      ->check(CLI::IsMember({"bash", "zsh", "fish"}))
      ->required();
  command->add_flag("--json", json_, "Print JSON");
  command->footer(
      "Example: source <(sdcwatch completion bash)\nExit status: 0 printed, 2 no such shell.");
}

bool CompletionCommand::answer(const std::vector<std::string>& words) const {
  if (words.empty() || words[0] != "_complete") return false;
  for (const std::string& word : completions(app_, {words.begin() + 1, words.end()}))
    std::puts(word.c_str());
  return true;
}

std::optional<int> CompletionCommand::run() const {
  if (shell_.empty()) return std::nullopt;
  const char* script = shell_ == "bash" ? kBash : shell_ == "zsh" ? kZsh : kFish;
  print_answer(json_, {{"format", 1}, {"shell", shell_}, {"script", script}}, script);
  return kClean;
}

}  // namespace sdcwatch::cli
