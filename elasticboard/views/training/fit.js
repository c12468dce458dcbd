// Fits a figure's axes to its data: the shared one unless it is zoomed, the vertical one to what is in view.
// It runs in the browser, so that it also works while a notebook's kernel is busy.

const [start, end, zoom_start, zoom_end, request] = ["start", "end", "zoom_start", "zoom_end", "request"].map(
  (name) => state.data[name][0],
)
;(x_range.states ??= new Set()).add(state) // for zoomed.js
if (request > (x_range.request ?? 0)) {
  x_range.request = request
  x_range.zoomed = !Number.isNaN(zoom_start)
  if (x_range.zoomed) x_range.setv({ start: zoom_start, end: zoom_end })
}
if (!x_range.zoomed) x_range.setv({ start, end })

const scaled = log_scale ? Math.log10 : (value) => value
let [low, high] = [Infinity, -Infinity]
for (const [name, { data }] of Object.entries(lines)) {
  const columns = name === "kept" || name === "discarded" ? [data.low, data.high] : [data.y]
  data.x.forEach((x, row) => {
    // The neighbours count too, since their lines reach into view.
    const near = [x, data.x[row - 1] ?? x, data.x[row + 1] ?? x]
    if (Number.isNaN(data.y[row]) || Math.max(...near) < x_range.start || Math.min(...near) > x_range.end) return
    for (const column of columns) {
      low = Math.min(low, scaled(column[row]))
      high = Math.max(high, scaled(column[row]))
    }
  })
}
if (low > high) [low, high] = [0, 1]
// A curve that is almost level is drawn so, and not with its rounding errors as mountains.
const [least_span] = state.data.least_span
const least = log_scale ? Math.log10(1 + least_span) : least_span * Math.max(-low, high) || 1
const room = Math.max(0, least - (high - low)) / 2
// Saves are marked below the curves, and everything else above them.
const span = high - low + 2 * room
const bounds = [low - room - 0.08 * span, high + room + 0.2 * span]
const [bottom, top] = log_scale ? bounds.map((value) => 10 ** value) : bounds
y_range.setv({ start: bottom, end: top })
