// The layout of every command's help.
#pragma once

#include <CLI/CLI.hpp>

#include "base/text.hpp"

namespace braid::cli {

/// By default, CLI11 prints an option's validators beside its name. This formatter prints one word for the value there,
/// and moves the choices and the default into the description.
class HelpFormatter : public CLI::Formatter {
 public:
  HelpFormatter() {
    label("SUBCOMMAND", "COMMAND");
    column_width(kColumn);
  }

  std::string make_option_opts(const CLI::Option* option) const override {
    if (option->get_type_size() == 0 || option->get_expected_max() == 0 || option->get_positional()) return "";
    const std::string type = option->get_type_name();
    for (const char* word : {"SIZE", "FILE"}) {
      if (type.find(word) != std::string::npos) return text(" {}", word);
    }
    if (!choicesOf(option).empty()) return " NAME";
    return type.starts_with("INT") || type.starts_with("UINT") ? " N" : " " + type.substr(0, type.find(':'));
  }

  std::string make_option_desc(const CLI::Option* option) const override {
    std::string description = option->get_description();
    if (const auto choices = choicesOf(option); !choices.empty()) description += ". One of: " + join(choices, ", ");
    if (option->get_type_size() != 0 && !option->get_default_str().empty()) {
      description += text(" (default: {})", option->get_default_str());
    }
    return wrapped(description);
  }

 private:
  static constexpr size_t kColumn = 26;
  static constexpr size_t kWidth = 100;

  static std::vector<std::string> choicesOf(const CLI::Option* option) {
    const std::string type = option->get_type_name();
    const size_t open = type.find('{');
    if (open == std::string::npos) return {};
    const auto names = split(std::string_view(type).substr(open + 1, type.find('}') - open - 1), ',');
    return {names.begin(), names.end()};
  }

  static std::string wrapped(std::string_view description) {
    std::vector<std::string> lines;
    for (const std::string_view word : split(description, ' ')) {
      if (lines.empty() || kColumn + lines.back().size() + word.size() >= kWidth) {
        lines.emplace_back(word);
      } else {
        lines.back() += text(" {}", word);
      }
    }
    return join(lines, "\n");
  }
};

}  // namespace braid::cli
