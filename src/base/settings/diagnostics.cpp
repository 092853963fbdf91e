#include <array>

#include "base/settings.hpp"

namespace braid {
namespace {

using Row = SettingRow;
using Value = std::string_view;

constexpr std::array kRows{
    Row{"NCCL_DEBUG", "NONE, VERSION, WARN, INFO or TRACE", "NONE", "How much to log.",
        [](Settings& s, Value value) { s.diagnostics.log.level = log::parseLevel(value); }},
    Row{"NCCL_DEBUG_SUBSYS", "list", "INIT,BOOTSTRAP,ENV", "The subsystems that INFO shows; ^ excludes.",
        [](Settings& s, Value value) { s.diagnostics.log.subsystems = log::parseSubsystems(value); }},
    Row{"NCCL_DEBUG_FILE", "path", "", "Append the log to this file; %h is the host and %p the process id.",
        [](Settings& s, Value value) { s.diagnostics.log.file = value; }},
    Row{"BRAID_INIT_TIMEOUT", "seconds", "600", "How long an init waits for the other ranks.",
        [](Settings& s, Value value) { s.diagnostics.initTimeout = parseNumber(value, 0.001, 1e9); }},
};

}  // namespace

std::span<const SettingRow> diagnosticRows() { return kRows; }

}  // namespace braid
