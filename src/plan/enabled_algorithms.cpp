#include "plan/enabled_algorithms.hpp"

#include <algorithm>
#include <span>

#include "algorithm/algorithms.hpp"
#include "algorithm/buffers.hpp"
#include "base/error.hpp"
#include "plan/cost_model.hpp"

namespace braid {
namespace {

/// NCCL's algorithms that Braid lacks. Jobs name them, mostly to exclude them.
constexpr std::array<std::string_view, 6> kForeignAlgorithms{"CollNet", "CollNetDirect", "CollNetChain",
                                                             "NVLS",    "NVLSTree",      "PAT"};

template <class Enum>
std::vector<Enum> firstValues(size_t count) {
  std::vector<Enum> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = static_cast<Enum>(i);
  return values;
}

template <class Enum>
std::string listNames(const std::vector<Enum>& values) {
  std::vector<std::string> names;
  names.reserve(values.size());
  for (const Enum value : values) names.emplace_back(nameOf(value));
  return join(names, ", ");
}

/// One of the two variables, parsed.
template <class Enum>
class Override {
 public:
  Override(std::string_view variable, std::string_view value, std::vector<Enum> known,
           std::span<const std::string_view> foreign)
      : setting_(text("{}={}", variable, value)), known_(std::move(known)), foreign_(foreign) {
    allowed_.fill(known_);
    for (const std::string_view clause : split(value, ';')) {
      const size_t colon = clause.find(':');
      if (colon == std::string_view::npos) {
        allowed_.fill(parseList(clause));
        continue;
      }
      const size_t kind = indexOf(parseName(trim(clause.substr(0, colon)), firstValues<Collective>(kCollectiveCount)));
      allowed_[kind] = parseList(trim(clause.substr(colon + 1)));
      named_[kind] = true;
    }
  }

  /// The allowed ones among `possible`. If there are none, all of them if `mayIgnore`, else an error.
  [[nodiscard]] std::vector<Enum> narrow(Collective kind, const std::vector<Enum>& possible, bool mayIgnore) const {
    std::vector<Enum> left = possible;
    std::erase_if(left, [&](Enum value) { return std::ranges::count(allowed_[indexOf(kind)], value) == 0; });
    if (!left.empty()) return left;
    if (mayIgnore && !named_[indexOf(kind)]) return possible;
    fail(ncclInvalidUsage, "{} leaves nothing that can run {} here; what can: {}", setting_, nameOf(kind),
         possible.empty() ? "sends and receives" : listNames(possible));
  }

 private:
  template <class Named>
  [[nodiscard]] Named parseName(std::string_view name, const std::vector<Named>& values) const {
    const auto found =
        std::ranges::find_if(values, [&](Named value) { return equalsIgnoringCase(nameOf(value), name); });
    if (found == values.end()) fail(ncclInvalidArgument, "{}: '{}' is none of {}", setting_, name, listNames(values));
    return *found;
  }

  [[nodiscard]] std::vector<Enum> parseList(std::string_view list) const {
    const bool inverted = list.starts_with('^');
    std::vector<Enum> named;
    for (const std::string_view name : split(list.substr(inverted ? 1 : 0), ',')) {
      const auto matches = [&](std::string_view other) { return equalsIgnoringCase(name, other); };
      if (std::ranges::none_of(foreign_, matches)) named.push_back(parseName(name, known_));
    }
    std::vector<Enum> allowed = known_;
    std::erase_if(allowed, [&](Enum value) { return (std::ranges::count(named, value) > 0) == inverted; });
    return allowed;
  }

  std::string setting_;
  std::vector<Enum> known_;
  std::span<const std::string_view> foreign_;
  std::array<std::vector<Enum>, kCollectiveCount> allowed_;
  std::array<bool, kCollectiveCount> named_{};
};

}  // namespace

EnabledAlgorithms enabledAlgorithms(const Machine& machine, const Settings& settings) {
  const auto allAlgorithms = firstValues<Algorithm>(indexOf(Algorithm::pair));
  const auto allProtocols = firstValues<Protocol>(kProtocolCount);
  const Override algorithms("NCCL_ALGO", settings.algorithms, allAlgorithms, kForeignAlgorithms);
  const Override protocols("NCCL_PROTO", settings.protocols, allProtocols, {});

  EnabledAlgorithms enabled;
  for (const Collective kind : firstValues<Collective>(kCollectiveCount)) {
    std::vector<Algorithm> runnable = allAlgorithms;
    std::erase_if(runnable, [&](Algorithm algorithm) {
      const bool barred = settings.deterministic && reduces(kind) && !isExact(algorithm);
      return barred || !canRun(machine, algorithm) || !serves(algorithm, kind);
    });
    // Every algorithm serves all-reduce, so a list that cannot run it can run nothing.
    enabled.algorithms[indexOf(kind)] = algorithms.narrow(kind, runnable, kind != Collective::allReduce);

    std::vector<Protocol> safe = allProtocols;
    std::erase_if(safe, [&](Protocol protocol) { return !machine.allows(protocol); });
    enabled.protocols[indexOf(kind)] = protocols.narrow(kind, safe, false);
  }
  return enabled;
}

}  // namespace braid
