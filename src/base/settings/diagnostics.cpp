#include <array>

#include "base/settings.hpp"

namespace braid {
namespace {

using Row = SettingRow;
using Value = std::string_view;

constexpr Value kUsualSubsystems = "INIT,BOOTSTRAP,ENV";
constexpr double kForEver = 1e9;

void applySubsystems(Settings& settings, Value value) {
  log::Subsystems& shown = settings.diagnostics.log.subsystems;
  // Those that NCCL_DEBUG names take the place of the default.
  if (shown == 0 || value != kUsualSubsystems) shown |= log::parseSubsystems(value);
}

double parseLimit(Value value) { return equalsIgnoringCase(value, "off") ? 0 : parseNumber(value, 0.0, kForEver); }

constexpr std::array kRows{
    Row{"NCCL_DEBUG", "NONE, VERSION, WARN, INFO, TRACE, or subsystems", "NONE", "How much to log.",
        [](Settings& s, Value value) { s.diagnostics.log = log::parseDebug(value); }},
    Row{"NCCL_DEBUG_SUBSYS", "list", kUsualSubsystems, "The subsystems that INFO shows; ^ excludes.", applySubsystems},
    Row{"NCCL_DEBUG_FILE", "path", "", "Append the log to this file; %h is the host and %p the process id.",
        [](Settings& s, Value value) { s.diagnostics.log.file = value; }},
    Row{"BRAID_INIT_TIMEOUT", "seconds", "600", "How long an init waits for the other ranks.",
        [](Settings& s, Value value) { s.diagnostics.initTimeout = parseNumber(value, 0.001, kForEver); }},
    Row{"BRAID_PEER_TIMEOUT", "seconds", "60", "How long a peer's host may be silent before it counts as dead.",
        [](Settings& s, Value value) { s.diagnostics.peerTimeout = parseNumber(value, 0.001, kForEver); }},
    Row{"BRAID_STALL_WARN", "seconds or off", "60", "How long a call waits before a report says for whom.",
        [](Settings& s, Value value) { s.diagnostics.stallWarning = parseLimit(value); }},
    Row{"BRAID_TIMEOUT", "seconds or off", "off", "How long a call waits before the communicator fails.",
        [](Settings& s, Value value) { s.diagnostics.callTimeout = parseLimit(value); }},
    Row{"BRAID_TRACE", "path", "", "Add every call to this timeline, for Perfetto; %h and %p as in NCCL_DEBUG_FILE.",
        [](Settings& s, Value value) { s.diagnostics.traceFile = value; }},
};

}  // namespace

std::span<const SettingRow> diagnosticRows() { return kRows; }

}  // namespace braid
