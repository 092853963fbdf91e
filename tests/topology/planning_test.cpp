// Unit tests of the topology and graph files, the paths and the search.
#include <gmock/gmock.h>

#include <numeric>
#include <random>

#include "topology/exercise.hpp"
#include "topology/formats/files.hpp"
#include "topology/formats/graph_builder.hpp"
#include "topology/formats/graph_file.hpp"
#include "topology/formats/topology_file.hpp"
#include "topology/search/search.hpp"

namespace braid::topology {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::string sample() { return readFile(SAMPLE_TOPOLOGY, kMaxXmlBytes); }

/// BRAID_TEST_TOPOLOGY_ROUNDS multiplies the number of random cases.
int cases(int usual) {
  const char* rounds = std::getenv("BRAID_TEST_TOPOLOGY_ROUNDS");
  return usual * (rounds != nullptr ? std::stoi(rounds) : 1);
}

std::string replaced(std::string value, std::string_view from, std::string_view to) {
  for (size_t at = value.find(from); at != std::string::npos; at = value.find(from, at + to.size()))
    value.replace(at, from.size(), to);
  return value;
}

XmlElement parse(const std::string& content) {
  std::vector<std::string> warnings;
  return parseTopology(content, "t.xml", warnings);
}

HostPlan planOf(const std::string& content, int hosts = 1, const PathRules& rules = {}) {
  HostPlan plan(buildGraph(parse(content)), rules, hosts);
  plan.search();
  return plan;
}

template <class Action>
std::string errorOf(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

std::string utf16(const std::string& ascii, bool isBig) {
  std::string result = isBig ? "\xfe\xff" : "\xff\xfe";
  for (const char letter : ascii) result += isBig ? std::string{'\0', letter} : std::string{letter, '\0'};
  return result;
}

TEST(TopologyFile, MeansTheSameHoweverItWasSaved) {
  const std::string clean = sample();
  const std::string declared = "<?xml version=\"1.0\" encoding=\"UTF-16\"?>\n" + clean;
  for (const std::string& saved :
       {declared, "\xef\xbb\xbf" + declared, utf16(declared, false), utf16(clean, true), utf16(clean, false).substr(2),
        replaced(clean, "\n", "\r\n"), replaced(clean, "  ", "\t"), replaced(clean, "\n", "<!-- it's <a> -- \"b -->\n"),
        replaced(clean, "\"", "'"), replaced(replaced(clean, ":1c:", ":1C:"), "0x03", "0X03"),
        replaced(clean, " PCIe", ""), replaced(clean, ".0 GT/s PCIe", " GT/s"), replaced(clean, "/>", " =\"\"/>"),
        replaced(clean, "\">", "\" =\"\" =\"\" >"), replaced(clean, "\" ", "\"\n "), replaced(clean, "=\"", " = \""),
        replaced(clean, "<nic>", "<nic><new><net/></new>")}) {
    EXPECT_EQ(formatTopology(parse(saved)), clean) << saved;
  }
}

TEST(TopologyFile, KeepsNamesAndSkipsNamelessAttributesInAnyEncoding) {
  const auto nameIn = [](const std::string& saved) { return buildGraph(parse(saved)).netNode(0).name; };
  const std::string dumped = replaced(sample(), "/>", " =\"\"/>");
  const std::string accentAndEmoji("\xe9\0\x3d\xd8\0\xde", 6);
  EXPECT_EQ(nameIn(replaced(utf16(dumped, false), utf16("mlx", false).substr(2), accentAndEmoji)),
            "\u00e9\U0001f6005_0");
  EXPECT_EQ(nameIn(replaced(dumped, "mlx", "\u00e9")), "\u00e95_0");
  EXPECT_EQ(nameIn(replaced(dumped, "mlx", "\xe9")), "?5_0") << "invalid UTF-8 is no reason to refuse a file";
}

TEST(TopologyFile, ABrokenOneGetsItsNameLineAndCause) {
  const std::string clean = sample();
  const std::vector<std::pair<std::string, std::string>> broken{
      {"", "t.xml:1: the file holds no <system>"},
      {"<graphs/>", "t.xml:1: expected <system>, not <graphs>"},
      {clean + clean, "t.xml:33: a second <system>"},
      {replaced(clean, "version=\"1", "version=\"2"), "t.xml:1: version 2 is unknown"},
      {replaced(clean, "</nic>", ""), "t.xml:19: <nic> of line 16 is not closed before </pci>"},
      {replaced(clean, "</system>\n", ""), "<system> of line 1 is not closed when the file ends"},
      {replaced(clean, "mlx5_0\"", "mlx5_0"), "t.xml:17: a value lacks its opening or closing quote"},
      {replaced(clean, "\"100000\"", "100000"), "t.xml:17: an attribute is not of the form"},
      {replaced(clean, "<net", "net"), "t.xml:17: stray text"},
      {utf16(replaced(replaced(clean, "100000", "100G"), "\n", "\r\n"), false), "t.xml:17: <net> has speed=\"100G\""},
      {replaced(clean, "count=\"1", "count=\"-1"), "t.xml:12: <nvlink> has count=\"-1\""},
      {replaced(clean, "8b:00.0", "8g:00.0"), "t.xml:28: <pci> has busid=\"0000:8g:00.0\""},
      {replaced(clean, "8b:00.0", "8a:00.0"), "t.xml:29: two GPUs have the bus id 0000:8a:00.0"},
      {replaced(clean, "dev=\"3\" sm=\"70\" rank=\"3\"", "dev=\"2\""), "t.xml:29: two GPUs have dev=\"2\""},
      {clean + '\0', "t.xml:33: this is not a text file"},
      {replaced(std::string(kMaxXmlDepth + 1, 'x'), "x", "<pci>\n"), "t.xml:65: elements nest more than 64 levels"},
      {std::string(kMaxXmlBytes + 1, ' '), "t.xml: the file is larger than the limit of 16 MiB"},
      {"<system><cpu>" + replaced(std::string(kMaxGpus + 1, 'x'), "x", "<pci><gpu/></pci>") + "</cpu></system>",
       "more than 128 GPUs"}};
  for (const auto& [content, cause] : broken) {
    EXPECT_THAT(errorOf([&source = content] { buildGraph(parse(source)); }), HasSubstr(cause));
  }
}

TEST(TopologyFile, AShortOnePlans) {
  const std::string shortest = R"(<system><cpu><pci>
    <pci><gpu dev="1" sm="80"/></pci> <pci><gpu dev="0" sm="80"/></pci> <pci><nic><net name="ib" speed="64000"/></nic></pci>
    </pci></cpu></system>)";
  EXPECT_EQ(planOf(shortest).rings.bandwidth(), 12);
  const HostPlan plan = planOf(formatTopology(parse(shortest)), 2);
  EXPECT_EQ(plan.rings.bandwidth(), 8);
  EXPECT_EQ(plan.paths.toNet(1, 0).type, PathType::pix);
}

TEST(TopologyFile, LeavesOutGpusAsNcclDoes) {
  const Graph unranked = buildGraph(parse(replaced(sample(), " rank=\"2\"", "")));
  EXPECT_EQ(unranked.gpus.size(), 3);
  EXPECT_THAT(unranked.warnings, ElementsAre(HasSubstr("t.xml:24: GPU 2 is left out")));
  EXPECT_EQ(buildGraph(parse(replaced(sample(), "<gpu dev=\"3\"", "<gone"))).gpus.size(), 3);
  EXPECT_EQ(buildGraph(parse(replaced(sample(), "gpu", "gone"))).gpus.size(), 4) << "hints name GPUs by class alone";
}

TEST(TopologyFile, AnyBytesArePlannedOrRefused) {
  const std::string clean = sample() + "\f" + formatGraphs(planOf(sample(), 2));
  const std::vector<std::string> words{"0",        "1", "-1",           "255",   "0x068000",    "0x068001",
                                       "0x030200", "",  "0000:1b:00.0", "ppc64", "99999999999", "<script>"};
  std::mt19937 random(4);
  int planned = 0;
  for (int round = 0; round < cases(300); ++round) {
    std::string input = round % 4 == 0 ? clean : sample();
    for (size_t edits = 1 + random() % 3; edits > 0; --edits) {
      const size_t at = random() % input.size();
      const size_t value = input.find("=\"", at);
      const size_t line = input.rfind('\n', at) + 1;
      const size_t length = input.find('\n', at + 1) - line;
      switch (random() % 8) {
        case 0:
          input[at] = static_cast<char>(random());
          break;
        case 1:
          input.insert(line, input.substr(line, length));
          break;
        case 2:
          input.replace(line, length, " ");
          break;
        default:
          if (value != std::string::npos)
            input.replace(value + 2, input.find('"', value + 2) - value - 2, words[random() % words.size()]);
      }
    }
    EXPECT_NO_THROW(planned += test::exercise(input) ? 1 : 0) << input;
  }
  EXPECT_GT(planned, cases(300) / 5);
  EXPECT_LT(planned, cases(300) * 4 / 5);
}

TEST(TopologyPaths, HaveNcclsTypesAndBandwidths) {
  const auto describe = [](const Path& path) {
    return text("{} {}{}", nameOf(path.type), path.bandwidth, path.throughHost ? " staged" : "");
  };
  const Paths usual = planOf(sample()).paths;
  EXPECT_EQ(describe(usual.between(0, 1)), "NVL 40");
  EXPECT_EQ(describe(usual.between(0, 2)), "NVB 20");
  EXPECT_EQ(describe(usual.between(0, 2, PathView::asRun)), "SYS 10 staged");
  EXPECT_EQ(describe(usual.between(2, 3)), "PHB 6 staged");
  EXPECT_EQ(describe(usual.toNet(0, 0)), "PIX 12.5");
  EXPECT_EQ(describe(usual.toNet(2, 0)), "PXN 12.5");
  EXPECT_EQ(describe(usual.fromNet(0, 2)), "SYS 10 staged");

  const Paths near = planOf(sample(), 1, {PathType::loc, PathType::loc}).paths;
  EXPECT_EQ(describe(near.between(0, 1)), "PHB 24 staged");
  EXPECT_EQ(describe(near.toNet(0, 0)), "PHB 12.5 staged");
  const Paths far = planOf(sample(), 1, {PathType::sys, PathType::sys}).paths;
  EXPECT_EQ(describe(far.between(0, 3)), "SYS 6");
  EXPECT_EQ(describe(far.toNet(3, 0)), "SYS 6");
}

TEST(TopologyPaths, SeeThroughBroadcomsLevelsAndAcrossHosts) {
  const std::string nested =
      R"(<system><cpu><pci vendor="0x1000" device="0xc030" subsystem_vendor="0x1000" subsystem_device="0x0072">
    <pci vendor="0x1000" device="0xc030" subsystem_vendor="0x1000" subsystem_device="0x1003"><pci><gpu dev="0"/></pci></pci>
    <pci><gpu dev="1"/></pci></pci></cpu></system>)";
  EXPECT_EQ(planOf(nested).paths.between(0, 1).type, PathType::pix);
  EXPECT_EQ(planOf(replaced(nested, "0xc030", "0xc031")).paths.between(0, 1).type, PathType::pxb);

  const std::string host = R"(<cpu host_hash="H" numaid="0"><pci busid="0000:01:00.0"><gpu dev="0" sm="100">
    <nvlink target="fffffff:ff:ff.0" count="18" tclass="0x068000"/></gpu></pci></cpu>)";
  const HostPlan domain = planOf("<system>" + replaced(host, "H", "0xa") + replaced(host, "H", "0xb") + "</system>");
  EXPECT_NEAR(domain.rings.bandwidth(), 18 * 40.1, 1e-6);
  EXPECT_THAT(formatGraphs(domain), HasSubstr("<gpu dev=\"0x100000000000000\"/>"));
}

/// A topology whose NVLinks follow a few random orders of the GPUs, one way or both, with one or more NVLinks to a hop.
/// Also returns the number of NVLinks that leave each GPU.
std::pair<std::string, int> randomMesh(std::mt19937& random) {
  const size_t gpus = 3 + random() % 14;
  const bool isTwoWay = random() % 4 != 0;
  const size_t widest = random() % 3 == 0 ? 3 : 1;
  std::vector<std::string> nvlinks(gpus);
  int linksEach = 0;
  for (size_t rings = 1 + random() % 9; rings > 0 && linksEach < 18; --rings) {
    std::vector<size_t> order(gpus);
    std::iota(order.begin(), order.end(), 0);
    for (size_t i = 1; i < gpus; ++i) std::swap(order[i], order[random() % (i + 1)]);
    const size_t count = 1 + random() % widest;
    const auto join = [&](size_t from, size_t to) {
      nvlinks[from] += text(R"(<nvlink target="{:x}" count="{}"/>)", to, count);
    };
    for (size_t i = 0; i < gpus; ++i) {
      join(order[i], order[(i + 1) % gpus]);
      if (isTwoWay) join(order[(i + 1) % gpus], order[i]);
    }
    linksEach += static_cast<int>(isTwoWay ? 2 * count : count);
  }
  std::string content = "<system><cpu>";
  for (size_t gpu = 0; gpu < gpus; ++gpu)
    content += text(R"(<pci busid="{0:x}"><gpu dev="{0}" sm="80">{1}</gpu></pci>)", gpu, nvlinks[gpu]);
  return {content + "</cpu></system>", linksEach};
}

TEST(TopologySearch, FindsAllTheBandwidthOfRandomMeshes) {
  for (int seed = 0; seed < cases(100); ++seed) {
    std::mt19937 random(seed);
    const auto [content, nvlinks] = randomMesh(random);
    const HostPlan plan(buildGraph(parse(content)), {}, 1);
    const ChannelSet rings = searchChannels(plan.loadModel(Pattern::ring));
    EXPECT_NEAR(rings.bandwidth(), 20.0 * nvlinks, 1e-6)
        << "seed " << seed << ", " << plan.graph.gpus.size() << " GPUs";
    EXPECT_EQ(plan.loadModel(Pattern::ring).worstInside(rings.list), PathType::nvl);
  }
}

TEST(TopologyGraphFile, ReadsBackAndRefusesWhatDoesNotFit) {
  const std::string graphs = formatGraphs(planOf(sample(), 2));
  const auto adopt = [](const std::string& content, const std::vector<int>& gpus = {0, 1, 2, 3}) {
    HostPlan plan(buildGraph(parse(sample())).withGpus(gpus), {}, 2);
    adoptGraphs(parseXml(content, "g.xml", "graphs"), plan);
    return plan;
  };
  EXPECT_EQ(formatGraphs(adopt(graphs)), graphs);
  EXPECT_THAT(adopt(graphs, {0, 1}).rings.list, testing::IsEmpty());

  const std::string chosen =
      "<graphs>\n<graph id='0' nchannels='1' speedinter='3'><channel>\n"
      "<gpu dev='3'/><gpu dev='0' rank='1'/><gpu dev='0x2'/><gpu dev='0'/></channel></graph></graphs>";
  EXPECT_THAT(adopt(chosen).rings.list, ElementsAre(GraphChannel{{3, 1, 2, 0}, 0, 0}));
  EXPECT_EQ(adopt(chosen).rings.speed, 3);
  const auto error = [&](std::string_view from, std::string_view to) {
    return errorOf([&] { adopt(replaced(chosen, from, to)); });
  };
  EXPECT_EQ(error("0x2", "a"), "g.xml:3: the machine has no GPU with dev=\"a\"");
  EXPECT_EQ(error("0x2", "3"), "g.xml:3: the channel lists GPU 3 twice");
  EXPECT_EQ(error("<gpu dev='3'/>", ""), "g.xml:2: the channel leaves out GPU 3");
  EXPECT_EQ(error("nchannels='1", "nchannels='2"), "g.xml:2: <graph> has nchannels=\"2\" but lists 1");
}

}  // namespace
}  // namespace braid::topology
