#include "plan/fabric_constants.hpp"

#include <algorithm>

#include "base/settings/row.hpp"

namespace braid {
namespace {

double parseConstant(const NamedConstant& constant, std::string_view value) {
  const ConstantRange& range = constant.row->range;
  if (range.zeroMeansNone && value == "0") return 0;
  try {
    return parseNumber(value, range.least, range.most);
  } catch (const Error& error) {
    fail(error.code(), "BRAID_COST_MODEL: {}={}: {}{}", constant.name, value, error.what(),
         range.zeroMeansNone ? ", or 0" : "");
  }
}

}  // namespace

double& NamedConstant::in(FabricConstants& constants) const {
  if (const auto* single = std::get_if<0>(&row->member)) return constants.**single;
  return (constants.*std::get<1>(row->member))[protocol];
}

std::vector<NamedConstant> namedConstants() {
  constexpr PerProtocol<std::string_view> kSuffixes{"_ll", "_ll128", "_simple"};
  std::vector<NamedConstant> all;
  for (const ConstantRow& row : kConstantRows) {
    const bool isSingle = row.member.index() == 0;
    for (size_t protocol = 0; protocol < (isSingle ? 1 : kProtocolCount); ++protocol) {
      all.push_back({text("{}{}", row.name, isSingle ? "" : kSuffixes[protocol]), &row, protocol});
    }
  }
  return all;
}

FabricConstants withOverrides(FabricConstants constants, std::string_view setting) {
  if (setting.empty()) return constants;
  const std::vector<NamedConstant> known = namedConstants();
  std::vector<std::string> names(known.size());
  std::ranges::transform(known, names.begin(), &NamedConstant::name);
  std::vector<bool> isGiven(known.size());
  for (const std::string_view clause : split(setting, ',')) {
    const size_t equals = clause.find('=');
    if (equals == std::string_view::npos) fail(ncclInvalidArgument, "BRAID_COST_MODEL: '{}' is not name=value", clause);
    const std::string_view name = trim(clause.substr(0, equals));
    const auto matches = [&](const std::string& other) { return equalsIgnoringCase(name, other); };
    const size_t index = std::ranges::find_if(names, matches) - names.begin();
    if (index == names.size())
      fail(ncclInvalidArgument, "BRAID_COST_MODEL: '{}' is none of {}", name, join(names, ", "));
    if (isGiven[index]) fail(ncclInvalidArgument, "BRAID_COST_MODEL: {} is given twice", names[index]);
    isGiven[index] = true;
    known[index].in(constants) = parseConstant(known[index], trim(clause.substr(equals + 1)));
  }
  return constants;
}

}  // namespace braid
