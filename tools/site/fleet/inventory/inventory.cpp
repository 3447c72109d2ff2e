// Reads the inventory as spreadsheets save it, with titles, footers, merged cells and local date
// formats. What could be misread is refused.

#include "inventory.hpp"

#include "common/dates.hpp"
#include "common/failure_modes.hpp"
#include "common/text_file.hpp"
#include "csv.hpp"

namespace sdcwatch::fleet {
namespace {

using Columns = std::vector<std::string_view>;

/// The standard name of the column with this heading, or "". Only letters count, so "PDU 2" is a
/// second `pdu`.
std::string_view column_named(std::string_view heading) {
  constexpr std::pair<std::string_view, std::string_view> kHeadings[] = {
      {"node", "node nodeid nodename host hostname server servername"},
      {"gpu", "gpu gpuuuid uuid gpuid"},
      {"rack", "rack rackid rackname cabinet"},
      {"slot", "slot rackslot rackunit rackposition position u ru"},
      {"serial",
       "serial serialnumber serialno sn serverserial serverserialnumber nodeserial servicetag"},
      {"gpu_slot", "gpuslot"},
      {"gpu_serial", "gpuserial gpuserialnumber gpuserialno gpusn"},
      {"model", "model gpumodel gputype"},
      {"generation", "generation gpugeneration architecture"},
      {"warranty",
       "warranty warrantyend warrantyends warrantyenddate warrantyuntil warrantyexpiry "
       "warrantyexpires warrantyexpiration"},
      {"switch", "switch switches switcha switchb leaf leafswitch ibswitch torswitch"},
      {"pdu", "pdu pdus pdua pdub"},
      {"cooling_loop", "coolingloop cooling loop cdu"},
      {"in_service", "inservice inservicedate inservicesince installed installdate commissioned"}};
  std::string letters = cli::lower_case(heading.substr(0, heading.find('(')));
  std::erase_if(letters, [](char c) { return c < 'a' || c > 'z'; });
  for (const auto& [column, headings] : kHeadings) {
    if (std::ranges::count(cli::split(headings, " "), letters) != 0) return column;
  }
  return {};
}

Columns columns_of(const CsvRow& row) {
  Columns columns;
  for (const std::string& cell : row.cells) columns.push_back(column_named(cell));
  return columns;
}

bool is_list(std::string_view column) { return column == "switch" || column == "pdu"; }

/// Parses one file into `rows`, and lists the headings that it does not know in `unused`.
class Sheet {
 public:
  Sheet(const std::string& path, const std::string& date_order)
      : path_(path), text_(cli::read_utf8(path, "CSV")) {
    CsvReader reader = find_header();
    for (CsvRow row; reader.next(row);) {
      if (reader.open_quote() != 0) refuse(reader.open_quote(), "a quote is never closed");
      if (!row.cells[0].starts_with('#') && row.cells != header_.cells) add(row);
    }
    read_dates(date_order);
  }

  std::vector<Asset> rows;
  std::vector<std::string> unused;

 private:
  static constexpr std::size_t kMaxRows = 200'000;

  [[noreturn]] void refuse(std::size_t line, std::string_view why) const {
    throw cli::InputError(fmt::format("{}, line {}: {}", path_, line, why));
  }

  /// Finds the heading row, which may stand below titles, and returns a reader that is just past
  /// it. It tries each separator, and takes the one that yields the most known columns.
  CsvReader find_header() {
    constexpr int kMostTitleRows = 50;
    std::optional<CsvReader> best;
    std::ptrdiff_t most = 1;
    for (const char separator : {',', ';', '\t', '|'}) {
      CsvReader reader(text_, separator);
      CsvRow row;
      for (int titles = 0; titles < kMostTitleRows && reader.next(row); ++titles) {
        const Columns columns = columns_of(row);
        const std::ptrdiff_t known = std::ssize(columns) - std::ranges::count(columns, "");
        if (known <= most || std::ranges::count(columns, "node") == 0) continue;
        std::tie(most, best, header_, columns_) = std::tie(known, reader, row, columns);
      }
    }
    if (!best)
      throw cli::InputError(fmt::format(
          "{} has no heading row with node, and a column such as rack or serial", path_));
    if (columns_.size() > CsvReader::kMaxColumns) refuse(header_.line, "it has over 1,024 columns");
    for (std::size_t i = 0; i < columns_.size(); ++i) {
      if (columns_[i].empty() && !header_.cells[i].empty()) unused.push_back(header_.cells[i]);
      if (!columns_[i].empty() && !is_list(columns_[i]) &&
          std::ranges::count(columns_, columns_[i]) > 1)
        refuse(header_.line, fmt::format("'{}' and another heading both mean {}; rename one",
                                         header_.cells[i], columns_[i]));
    }
    return *best;
  }

  void add(const CsvRow& row) {
    Asset asset;
    for (std::size_t i = 0; i < row.cells.size(); ++i) {
      std::string cell = row.cells[i];
      if (cell.starts_with("=\"") && cell.ends_with('"')) cell = cell.substr(2, cell.size() - 3);
      if (cli::is_among(cli::lower_case(cell),
                        {"", "-", "\u2013", "\u2014", "n/a", "#n/a", "na", "null", "none"}))
        continue;
      if (i >= columns_.size())
        refuse(row.line, "it has more cells than there are headings; is a quote missing?");
      if (columns_[i].empty()) continue;
      if (columns_[i].ends_with("serial") && cell.find("E+") != std::string::npos)
        refuse(row.line,
               fmt::format(
                   "the spreadsheet has rounded the serial number to {}; format the column as text",
                   cell));
      std::string& value = asset[std::string(columns_[i])];
      value += (value.empty() ? "" : ", ") + cell;
    }
    // Merged cells are saved as one value, and then blanks.
    if (!asset.contains("node") && asset.contains("gpu") && !rows.empty())
      asset["node"] = rows.back().at("node");
    if (!asset.contains("node") && asset.size() > 1) refuse(row.line, "it names no node");
    if (asset.size() < 2) return;  // A subheading, or a footer.
    if (cli::is_among(cli::lower_case(asset["node"]),
                      {"total", "totals", "total:", "subtotal", "grand total", "sum"}))
      return;
    // A row takes about a kilobyte of memory, however short it is in the file.
    if (rows.size() == kMaxRows)
      refuse(row.line,
             "an inventory may have up to 200,000 rows; keep only this fleet's servers and cards");
    require_agreement(asset, row.line);
    rows.push_back(std::move(asset));
    lines_.push_back(row.line);
  }

  /// Throws if an earlier row gave the server another rack, slot or serial number. A server may
  /// have several rows, as for its switches.
  void require_agreement(Asset& asset, std::size_t line) {
    Asset& known = places_[asset["node"]];
    for (const char* column : {"rack", "slot", "serial"}) {
      if (asset.contains("gpu") || !asset.contains(column)) continue;
      if (const auto [first, is_new] = known.try_emplace(column, asset[column]);
          first->second != asset[column])
        refuse(line, fmt::format("an earlier row gives {} the {} '{}'", asset["node"], column,
                                 first->second));
    }
  }

  /// Rewrites the dates like 2026-01-31. Unless `order` is given, the dates that can be read only
  /// one way decide it for the others.
  void read_dates(std::string order) {
    std::set<std::string> orders;
    each_date([&](std::size_t /*line*/, const char* /*column*/, const std::string& cell) {
      const auto [day_first, month_first] = cli::read_date(cell);
      if (day_first.has_value() != month_first.has_value())
        orders.insert(day_first ? "day-first" : "month-first");
    });
    if (order.empty() && orders.size() == 1) order = *orders.begin();
    each_date([&](std::size_t line, std::string_view column, std::string& cell) {
      const auto [day_first, month_first] = cli::read_date(cell);
      const auto date = order.empty()          ? cli::plain_date(cell)
                        : order == "day-first" ? day_first
                                               : month_first;
      if (date) {
        cell = cli::iso_date(*date);
      } else if (day_first && month_first) {
        refuse(
            line,
            fmt::format("{} can be read two ways; write it like 2026-01-31, or set inventory.dates "
                        "(or --dates) to day-first or month-first",
                        cell));
      } else if (day_first || month_first || column != "warranty") {
        refuse(line, fmt::format("'{:.40}' is not a {}{}date; write it like 2026-01-31", cell,
                                 order, order.empty() ? "" : " "));
      }
    });
  }

  template <class Visit>
  void each_date(const Visit& visit) {
    for (std::size_t i = 0; i < rows.size(); ++i) {
      for (const char* column : {"warranty", "in_service"}) {
        if (rows[i].contains(column)) visit(lines_[i], column, rows[i][column]);
      }
    }
  }

  std::string path_;
  std::string text_;
  CsvRow header_;
  Columns columns_;
  std::vector<std::size_t> lines_;
  std::unordered_map<std::string, Asset> places_;
};

}  // namespace

Inventory::Inventory(const std::string& path, const std::string& date_order) {
  Sheet sheet(path, date_order);
  rows_ = std::move(sheet.rows);
  unused_ = std::move(sheet.unused);
  // A node has what its own rows say, or else what all its cards' rows agree on.
  std::unordered_map<std::string, Asset> of_cards;
  for (std::size_t i = 0; i < rows_.size(); ++i) {
    const bool is_card = rows_[i].contains("gpu");
    if (is_card) cards_[cli::lower_case(rows_[i]["gpu"])] = i;
    Asset& node = (is_card ? of_cards : nodes_)[rows_[i]["node"]];
    for (const auto& [column, value] : rows_[i]) {
      if (column.starts_with("gpu")) continue;
      std::string& known = node.try_emplace(column, value).first->second;
      if (is_card && known != value) known.clear();
    }
  }
  for (auto& [node, agreed] : of_cards) {
    std::erase_if(agreed, [](const auto& cell) { return cell.second.empty(); });
    nodes_[node].merge(agreed);
  }
}

Asset Inventory::of(const std::string& node, const std::string& card) const {
  const auto own = cards_.find(cli::lower_case(card));
  Asset asset = own != cards_.end() ? rows_[own->second] : Asset();
  // A card that has moved to another node keeps only the columns that describe the card itself.
  if (asset["node"] != node) {
    std::erase_if(asset, [](const auto& cell) {
      return !cli::is_among(cell.first,
                            {"gpu", "gpu_serial", "model", "generation", "warranty", "in_service"});
    });
  }
  if (const auto host = nodes_.find(node); host != nodes_.end())
    asset.insert(host->second.begin(), host->second.end());
  return asset;
}

SharedParts Inventory::parts() const {
  static const std::map<std::string, std::string> labels{{"switch", "switch"},
                                                         {"pdu", "PDU"},
                                                         {"cooling_loop", "cooling loop"},
                                                         {"rack", "rack"},
                                                         {"in_service", "the in-service date"}};
  SharedParts parts;
  for (const Asset& row : rows_) {
    for (const auto& [column, label] : labels) {
      if (!row.contains(column)) continue;
      for (const std::string_view part :
           cli::split(row.at(column), is_list(column) ? ",;\n" : "\n"))
        parts.add(row.at("node"), fmt::format("{} {}", label, part));
    }
  }
  return parts;
}

std::string generation_of(std::string_view model) {
  constexpr std::pair<std::string_view, std::string_view> kModels[] = {
      {"Blackwell", "blackwell b100 b200 b300 gb200 gb300 gb10"},
      {"Hopper", "hopper h100 h200 h800 h20 gh200"},
      {"Ada", "ada l4 l20 l40 l40s"},
      {"Ampere", "ampere a100 a800 a30 a40 a10 a10g a16 a6000"},
      {"Turing", "turing t4"},
      {"Volta", "volta v100 v100s"},
      {"Pascal", "pascal p100 p40"}};
  const std::string text = cli::lower_case(model);
  for (const auto& [generation, names] : kModels) {
    const cli::StringViews words = cli::split(text, " -_");
    if (std::ranges::find_first_of(words, cli::split(names, " ")) != words.end())
      return std::string(generation);
  }
  return {};
}

}  // namespace sdcwatch::fleet
