// The vector scan's histogram, computed as a positional population count. simd_scan.inl includes
// it.
//
// A table look-up turns each element's bin into one bit of a byte, and carry-save adders sum those
// bytes bit by bit. One pass covers a *window* of 8 bins, and most tiles need only one or two
// windows.

/// Counts bins 1 and up, over all tiles of a scan. `ScanResult::finish` derives bin 0.
class BinCounter {
 public:
  /// Turns each byte from an element's band into its *index*, which is its bin less one. The bands
  /// of bin 0 wrap to 128 or more, and so fall in no window.
  SDCWATCH_SIMD static Ints to_indices(Ints bands) { return add8(bands, splat8(255 - kFirstBand)); }

  /// Counts one tile's `size` indices, which must fill a multiple of 16 vectors. `low` is the
  /// lowest index, and `top_band` the highest band.
  SDCWATCH_SIMD void count(std::byte* indices, std::size_t size, std::uint32_t low,
                           std::uint32_t top_band) {
    constexpr std::uint32_t kLast = kHistogramBins - 2;
    if (low >= 128) return;
    const std::uint32_t high = std::min(top_band - kFirstBand - 1, kLast);
    low = std::min(low, kLast);
    // Clamps the indices to the last bin, which is open-ended. Few tiles need this pass.
    for (std::size_t at = 0; top_band - kFirstBand - 1 > kLast && at < size; at += sizeof(Ints))
      store_ints(indices + at, signed_min8(load_ints(indices + at), splat8(kLast)));
    for (std::uint32_t first = low; first <= high; first += 8) {
      if (high - low < 16) {
        count_window<false>(indices, size, first);
      } else {
        count_window<true>(indices, size, first);
      }
    }
  }

  /// Adds the counts to `histogram`, including those that are still in the adders.
  SDCWATCH_SIMD void finish(std::uint64_t* histogram) {
    for (std::uint32_t first = 0; first < kHistogramBins; ++first) {
      if ((used_ >> first & 1) == 0) continue;
      for (int level = 0; level < 4; ++level) tally(adders_[first][level], first, level);
    }
    for (std::uint32_t bin = 1; bin < kHistogramBins; ++bin) histogram[bin] += counts_[bin - 1];
  }

 private:
  /// Loads a vector of indices, and turns each into the bit for its place in the window, or 0. The
  /// look-up sees only an index's low four bits. So if the tile spans over 16 bins (`kWide`),
  /// indices outside the window must be masked first.
  template <bool kWide>
  SDCWATCH_SIMD static Ints one_hot(const std::byte* at, Ints table, Ints shift) {
    Ints index = load_ints(at);
    if constexpr (kWide) index = add8_saturating(add8(index, shift), splat8(0x70));
    return look_up8(table, index);
  }

  /// Adds 2^(kLevel + 1) vectors to the adders, and returns the carry out of `kLevel`.
  template <int kLevel, bool kWide>
  SDCWATCH_SIMD static Ints add_up(Ints* sums, const std::byte* at, Ints table, Ints shift) {
    const std::byte* second = at + (sizeof(Ints) << kLevel);
    if constexpr (kLevel == 0) {
      return carry_save_add(sums[0], one_hot<kWide>(at, table, shift),
                            one_hot<kWide>(second, table, shift));
    } else {
      const Ints a = add_up<kLevel - 1, kWide>(sums, at, table, shift);
      const Ints b = add_up<kLevel - 1, kWide>(sums, second, table, shift);
      return carry_save_add(sums[kLevel], a, b);
    }
  }

  /// Counts the indices from `first` to `first + 7`.
  template <bool kWide>
  SDCWATCH_SIMD void count_window(const std::byte* indices, std::size_t size, std::uint32_t first) {
    static constexpr std::uint8_t kBits[32] = {1, 2, 4, 8, 16, 32, 64, 128, 0, 0, 0, 0, 0, 0, 0, 0,
                                               1, 2, 4, 8, 16, 32, 64, 128, 0, 0, 0, 0, 0, 0, 0, 0};
    const Ints table = splat128(load128(kBits + (kWide ? 0 : 16 - first % 16)));
    const Ints shift = splat8(256 - first);
    Ints* kept = adders_[first];
    if ((used_ >> first & 1) == 0) kept[0] = kept[1] = kept[2] = kept[3] = splat32(0);
    used_ |= 1U << first;

    Ints sums[4] = {kept[0], kept[1], kept[2], kept[3]};
    for (std::size_t at = 0; at < size; at += 16 * sizeof(Ints)) {
      tally(add_up<3, kWide>(sums, indices + at, table, shift), first, 4);
    }
    kept[0] = sums[0], kept[1] = sums[1], kept[2] = sums[2], kept[3] = sums[3];
  }

  /// For each of the window's 8 bits, adds 2^`level` to its count for every byte that has the bit
  /// set.
  SDCWATCH_SIMD void tally(Ints bits, std::uint32_t first, int level) {
    SDCWATCH_SIMD_UNROLL
    for (std::uint32_t k = 0; k < 8; ++k) {
      counts_[first + 7 - k] += static_cast<std::uint64_t>(count_top_bits8(bits)) << level;
      bits = add8(bits, bits);
    }
  }

  Ints adders_[kHistogramBins][4];  // The 1s, 2s, 4s and 8s, by each window's first index.
  std::uint32_t used_ = 0;          ///< A bit for each window whose adders are initialised.
  std::uint64_t counts_[kHistogramBins + 8] = {};
};
