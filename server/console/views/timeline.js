// A histogram of matches over time. Each bar links to the same search, limited to that bucket's time range.

/** @import { Counts } from "../types.js" */

import { h } from "../dom.js";
import { formatCount, formatDuration, formatNumber, formatTimestamp } from "../format.js";
import { mergeParameters } from "../query.js";
import { buildSearchUrl } from "../router.js";

/** The time axis is padded to at least this many buckets, which limits the width of a bar. */
const MIN_BUCKET_COUNT = 24;

/**
 * Implements a roving tabindex: the chart is one tab stop, and the arrow, Home and End keys move focus among `bars`.
 * @param {HTMLElement[]} bars
 * @param {KeyboardEvent} event
 */
function moveFocus(bars, event) {
  const currentIndex = bars.findIndex((bar) => bar === event.target);
  const indexesByKey = new Map([
    ["ArrowLeft", currentIndex - 1],
    ["ArrowRight", currentIndex + 1],
    ["Home", 0],
    ["End", bars.length - 1],
  ]);
  const targetBar = bars[indexesByKey.get(event.key) ?? -1];
  if (!targetBar || event.altKey || event.metaKey) return;
  event.preventDefault();
  for (const bar of bars) bar.tabIndex = bar === targetBar ? 0 : -1;
  targetBar.focus();
}

/**
 * Renders the time buckets of `counts` as a bar chart.
 * @param {Counts} counts Must have at least one group.
 * @param {URLSearchParams} parameters The current search, from which each bar's link is derived.
 */
export function renderTimeline({ groups, bucket_seconds: bucketSeconds = 1 }, parameters) {
  const bucketMilliseconds = bucketSeconds * 1000;
  const buckets = groups.map((group) => ({ start: Date.parse(group.key ?? ""), count: group.count }));
  const axisEnd = buckets[buckets.length - 1].start + bucketMilliseconds;
  const axisStart = Math.min(buckets[0].start, axisEnd - MIN_BUCKET_COUNT * bucketMilliseconds);
  const maxCount = Math.max(...buckets.map((bucket) => bucket.count));
  const defaultCaption = `Receipts logged per ${formatDuration(bucketSeconds).replace(/^1 /, "")}, in UTC`;
  const caption = h("figcaption", {}, defaultCaption);
  const resetCaption = () => {
    caption.textContent = defaultCaption;
  };

  const bars = buckets.map((bucket, index) => {
    const from = new Date(bucket.start).toISOString();
    const to = new Date(bucket.start + bucketMilliseconds).toISOString();
    const label = `${formatCount(bucket.count, "receipt")} from ${formatTimestamp(from)} UTC`;
    const showLabel = () => {
      caption.textContent = label;
    };
    const bar = h("a", {
      href: buildSearchUrl(mergeParameters(parameters, { from, to })),
      "aria-label": label,
      tabindex: index === 0 ? 0 : -1,
      onfocus: showLabel,
      onpointerenter: showLabel,
      onblur: resetCaption,
      onpointerleave: resetCaption,
    });
    // The content security policy blocks `style` attributes, but allows changes through the CSSOM.
    bar.style.setProperty("--bucket-index", String((bucket.start - axisStart) / bucketMilliseconds));
    bar.style.setProperty("--height", String(bucket.count / maxCount));
    return bar;
  });

  /** @param {KeyboardEvent} event */
  const onkeydown = (event) => moveFocus(bars, event);
  const plot = h("div", { class: "plot", onkeydown }, bars);
  plot.style.setProperty("--bucket-count", String((axisEnd - axisStart) / bucketMilliseconds));
  const countAxis = h("div", { class: "scale" }, h("span", {}, formatNumber(maxCount)), h("span", {}, "0"));
  const ticks = [axisStart, (axisStart + axisEnd) / 2, axisEnd].map((time) => h("span", {}, formatTimestamp(time)));
  const timeAxis = h("div", { class: "ticks" }, ticks);
  return h("figure", { class: "timeline" }, caption, countAxis, plot, timeAxis);
}
