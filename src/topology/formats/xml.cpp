// pugixml parses the XML. Before it does, XmlReader scans the text once, to enforce the limits, to blank the nameless
// attributes that NCCL writes, and to prepare better messages for the commonest mistakes.
#include "topology/formats/xml.hpp"

#include <iconv.h>

#include <pugixml.hpp>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <locale>

#include "topology/formats/files.hpp"

namespace braid::topology {
namespace {

// NCCL refuses a file with a longer name or value, or with more attributes on one element, so the writer leaves those
// out.
constexpr size_t kMaxWrittenText = 254;
constexpr size_t kMaxWrittenAttributes = 16;

bool isControl(char letter) { return static_cast<uint8_t>(letter) < 0x20 || letter == 0x7f; }

std::string lowerCase(std::string name) {
  for (char& letter : name) letter = std::tolower(letter, std::locale::classic());
  return name;
}

/// Converts a file from the encoding that pugixml finds it to have. pugixml keeps its own conversion private, and the
/// scan needs the text: NCCL's nameless attributes would stop the parser, and errors count lines.
std::string toUtf8(std::string content) {
  // Indexed by pugi::xml_encoding. The unnamed ones are UTF-8 and values that a parse never reports.
  constexpr std::array kNames{"", "", "UTF-16LE", "UTF-16BE", "", "UTF-32LE", "UTF-32BE", "", "", "ISO-8859-1"};
  const auto encoding =
      pugi::xml_document().load_buffer(content.data(), std::min<size_t>(content.size(), 256)).encoding;
  if (*kNames[encoding] == '\0') return content;
  iconv_t converter = iconv_open("UTF-8//IGNORE", kNames[encoding]);
  if (reinterpret_cast<intptr_t>(converter) == -1) failErrno(text("decode {}", kNames[encoding]));
  std::string utf8(2 * content.size(), '\0');
  std::pair from(content.data(), content.size());
  std::pair to(utf8.data(), utf8.size());
  iconv(converter, &from.first, &from.second, &to.first, &to.second);
  iconv_close(converter);
  return utf8.erase(utf8.size() - to.second);
}

class XmlReader {
 public:
  XmlReader(std::string content, const std::string& file)
      : content_(toUtf8(std::move(content))), file_(std::make_shared<std::string>(file)) {}

  XmlElement read(std::string_view root) {
    if (const size_t zero = content_.find('\0'); zero != std::string::npos) reject(zero, "this is not a text file");
    scan();
    pugi::xml_document document;
    const auto result = document.load_buffer(content_.data(), content_.size(),
                                             pugi::parse_default | pugi::parse_fragment, pugi::encoding_utf8);
    if (!result) reject(result.offset, explain(result));
    XmlElement top{.file = file_, .line = 1};
    convertChildren(document, top, 1);
    if (top.children.empty()) top.reject(text("the file holds no <{}> element", root));
    const auto isRoot = [&](const XmlElement& element) { return element.name == root; };
    const auto found = std::ranges::find_if(top.children, isRoot);
    if (found == top.children.end()) {
      top.children.front().reject(text("expected <{}>, not <{}>", root, printable(top.children.front().name)));
    }
    if (const auto second = std::find_if(std::next(found), top.children.end(), isRoot); second != top.children.end()) {
      second->reject(text("a second <{}>; a file may hold only one", root));
    }
    if (found->integer("version", 0, INT32_MAX).value_or(1) != 1) {
      found->reject(text("version {} is unknown; expected 1", found->get("version")));
    }
    return std::move(*found);
  }

 private:
  /// The line that holds byte `offset`. Counting resumes from the last call, so rising offsets take linear time in all.
  int lineAt(size_t offset) {
    offset = std::min(offset, content_.size());
    if (offset < counted_) std::tie(counted_, line_) = std::pair(0, 1);
    for (; counted_ < offset; ++counted_) {
      const char letter = content_[counted_];
      if (letter == '\n' || (letter == '\r' && content_[counted_ + 1] != '\n')) ++line_;
    }
    return line_;
  }

  [[noreturn]] void reject(size_t offset, std::string_view problem) {
    XmlElement{.file = file_, .line = lineAt(offset)}.reject(problem);
  }

  std::string explain(const pugi::xml_parse_result& result) {
    if (result.status == pugi::status_bad_attribute) return "an attribute is not of the form name=\"value\"";
    if (result.status != pugi::status_end_element_mismatch) return lowerCase(result.description());
    return mismatch_.empty() ? "a closing tag matches no open element" : mismatch_;
  }

  [[nodiscard]] std::string_view nameAt(size_t at) const {
    return std::string_view(content_).substr(at, content_.find_first_of(" \t\r\n/<>", at) - at);
  }

  /// Enforces the limits before pugixml allocates anything, and repairs each start tag. If the tags do not nest, notes
  /// which element is left open, since pugixml does not say.
  void scan() {
    std::vector<size_t> open;
    int elements = 0;
    const auto noteUnclosed = [&](std::string_view where) {
      if (!mismatch_.empty()) return;
      mismatch_ = text("<{}> of line {} is not closed {}", printable(nameAt(open.back())), lineAt(open.back()), where);
    };
    for (size_t at = content_.find('<'); at < content_.size(); at = content_.find('<', at)) {
      const size_t name = at + 1;
      if (content_.compare(name, 3, "!--") == 0) {
        at = content_.find("-->", name + 3);
      } else if (content_[name] == '?' || content_[name] == '!') {
        at = content_.find('>', name);
      } else if (content_[name] == '/') {
        if (open.empty()) return;
        const std::string_view closed = nameAt(name + 1);
        if (closed != nameAt(open.back())) noteUnclosed(text("before </{}>", printable(closed)));
        open.pop_back();
        at = name;
      } else {
        if (++elements > kMaxXmlElements) reject(at, text("more than {} elements", kMaxXmlElements));
        if (open.size() == kMaxXmlDepth) reject(at, text("elements nest more than {} levels deep", kMaxXmlDepth));
        at = mendTag(name + nameAt(name).size());
        if (at >= content_.size() || content_[at - 1] != '/') open.push_back(name);
      }
    }
    if (!open.empty()) noteUnclosed("when the file ends");
  }

  /// Blanks the nameless attributes (="") that NCCL writes, in the start tag whose attributes begin at `at`. Returns
  /// the offset of the tag's end.
  size_t mendTag(size_t at) {
    bool hasName = false;
    for (; at < content_.size() && content_[at] != '>' && content_[at] != '<'; ++at) {
      const char letter = content_[at];
      if (letter == '=' && !hasName && (content_.compare(at, 3, "=\"\"") == 0 || content_.compare(at, 3, "=''") == 0)) {
        std::fill_n(&content_[at], 3, ' ');
      } else if (letter == '"' || letter == '\'') {
        const size_t end = content_.find(letter, at + 1);
        // No real value spans lines. Stopping here reports a missing quote on its own line, not at the next quote.
        if (end == std::string::npos ||
            std::string_view(content_).substr(at, end - at).find('\n') != std::string::npos) {
          reject(at, "a value lacks its opening or closing quote");
        }
        at = end;
        hasName = false;
      } else if (static_cast<uint8_t>(letter) > ' ') {
        hasName = true;
      }
    }
    return at;
  }

  void convertChildren(const pugi::xml_node& parent, XmlElement& into, int depth) {
    for (const pugi::xml_node& node : parent.children()) {
      const auto offset = static_cast<size_t>(node.offset_debug());
      if (node.type() != pugi::node_element) {
        reject(content_.find_first_not_of(" \t\r\n", offset),
               text("stray text \"{}\"; only tags and comments are allowed", printable(trim(node.value()))));
      }
      if (depth > kMaxXmlDepth) reject(offset, text("elements nest more than {} levels deep", kMaxXmlDepth));
      XmlElement& element = into.add(lowerCase(node.name()));
      element.file = file_;
      element.line = lineAt(offset);
      for (const pugi::xml_attribute& attribute : node.attributes()) {
        element.attributes.emplace_back(lowerCase(attribute.name()), attribute.value());
      }
      convertChildren(node, element, depth + 1);
    }
  }

  std::string content_;
  std::shared_ptr<const std::string> file_;
  std::string mismatch_;  ///< The message for the first element that is not closed.
  size_t counted_ = 0;    ///< The offset that lineAt() has counted up to, which is on line `line_`.
  int line_ = 1;
};

}  // namespace

bool XmlElement::has(std::string_view key) const { return std::ranges::count(attributes, key, &Attribute::first) > 0; }

std::string_view XmlElement::get(std::string_view key) const {
  const auto found = std::ranges::find(attributes, key, &Attribute::first);
  return found == attributes.end() ? "" : trim(found->second);
}

std::optional<int64_t> XmlElement::integer(std::string_view key, int64_t least, int64_t most, int base) const {
  if (!has(key)) return std::nullopt;
  const std::string value(get(key));
  char* end = nullptr;
  errno = 0;
  const int64_t number = std::strtoll(value.c_str(), &end, base);
  const std::string_view rest = end;
  const bool isWhole = rest.empty() || (rest[0] == '.' && rest.find_first_not_of('0', 1) == std::string_view::npos);
  if (errno != 0 || !isWhole || number < least || number > most) {
    reject(text("<{}> has {}=\"{}\"; expected a whole number from {} to {}", name, key, printable(value), least, most));
  }
  return number;
}

uint64_t XmlElement::bits(std::string_view key) const {
  return std::strtoull(std::string(get(key)).c_str(), nullptr, 16);
}

bool XmlElement::hasChild(std::string_view childName) const {
  return std::ranges::count(children, childName, &XmlElement::name) > 0;
}

void XmlElement::set(std::string_view key, std::string value) {
  setIfMissing(key, "");
  std::ranges::find(attributes, key, &Attribute::first)->second = std::move(value);
}

void XmlElement::setIfMissing(std::string_view key, std::string value) {
  if (!has(key)) attributes.emplace_back(key, std::move(value));
}

void XmlElement::erase(std::string_view key) {
  std::erase_if(attributes, [&](const auto& attribute) { return attribute.first == key; });
}

XmlElement& XmlElement::add(std::string childName) {
  return children.emplace_back(XmlElement{.name = std::move(childName)});
}

std::string XmlElement::locate(std::string_view problem) const {
  return file ? text("{}:{}: {}", *file, line, problem) : text("the discovered topology: {}", problem);
}

void XmlElement::reject(std::string_view problem) const { throw Error(ncclInvalidArgument, locate(problem)); }

XmlElement parseXml(std::string content, const std::string& file, std::string_view root) {
  if (content.size() > kMaxXmlBytes) {
    fail(ncclInvalidArgument, "{}: the file is larger than the limit of {}", file, formatBytes(kMaxXmlBytes));
  }
  return XmlReader(std::move(content), file).read(root);
}

XmlElement readXml(const std::string& path, std::string_view root) {
  return parseXml(readFile(path, kMaxXmlBytes + 1), path, root);
}

std::string formatXml(const XmlElement& element, size_t indent) {
  const std::string margin(indent, ' ');
  std::string out = margin + "<" + element.name;
  size_t written = 0;
  for (const auto& [key, value] : element.attributes) {
    const std::string escaped = escapeMarkup(value);
    if (key.size() > kMaxWrittenText || escaped.size() > kMaxWrittenText || ++written > kMaxWrittenAttributes) continue;
    out += text(" {}=\"{}\"", key, escaped);
  }
  if (element.children.empty()) return out + "/>\n";
  out += ">\n";
  for (const XmlElement& child : element.children) out += formatXml(child, indent + 2);
  return text("{}{}</{}>\n", out, margin, element.name);
}

std::string escapeMarkup(std::string_view value) {
  std::string result;
  for (const char letter : value) {
    if (isControl(letter)) {
      result += ' ';
    } else if (std::string_view("&<>\"'").find(letter) != std::string_view::npos) {
      result += text("&#{};", int{letter});
    } else {
      result += letter;
    }
  }
  return result;
}

std::string printable(std::string_view value, size_t longest) {
  const auto& utf8 = std::use_facet<std::codecvt<char32_t, char, std::mbstate_t>>(std::locale::classic());
  std::string result;
  while (!value.empty() && result.size() < longest) {
    std::mbstate_t state{};
    const int length = utf8.length(state, value.begin(), value.end(), 1);  // Of one character; 0 if it is invalid.
    result += length > 0 && !isControl(value[0]) ? value.substr(0, length) : "?";
    value.remove_prefix(std::max(length, 1));
  }
  return value.empty() ? result : result + "...";
}

}  // namespace braid::topology
