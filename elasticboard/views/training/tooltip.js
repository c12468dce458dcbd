// Returns the text of a tooltip: each line's value under the pointer, and the marks nearby. Bokeh escapes it.

const NEAR = 0.008 * (x_range.end - x_range.start) // about the size of a mark
const MARKS = 4
const number = (amount) => {
  const tiny = amount !== 0 && Math.abs(amount) < 1e-4
  return tiny ? amount.toExponential(3) : amount.toLocaleString("en", { maximumSignificantDigits: 4 })
}

// Returns the row that is closest to the pointer, unless the pointer is in a gap or beyond the line's ends.
const closest = ({ x, round }) => {
  const rows = [...x.keys()].filter((row) => !Number.isNaN(round[row]))
  const distance = (row) => Math.abs(x[row] - value)
  const best = rows.reduce((best, row) => (distance(row) < distance(best) ? row : best), rows[0])
  const onward = rows.some((row) => round[row] === round[best] && (x[row] - value) * (x[best] - value) <= 0)
  return onward || distance(best) <= 2 * NEAR ? best : undefined
}

const text = []
const labels = {
  kept: "",
  discarded: "Before the restart",
  rank: state.data.rank[0],
  rank_discarded: `${state.data.rank[0]} before the restart`,
  other: state.data.other[0],
}
for (const [name, label] of Object.entries(labels)) {
  const { data } = lines[name]
  const row = closest(data)
  if (row === undefined) continue
  if (!text.length && name !== "other") {
    const clock = new Date(data.time[row]).toISOString().slice(11, 19)
    text.push(`Step ${data.step[row].toLocaleString("en")} · ${clock} · v${data.round[row]}`)
  }
  const parts = []
  if (!Number.isNaN(data.mean[row])) parts.push(`${number(data.mean[row])} ${unit}`.trim())
  const [low, high] = [number(data.min[row]), number(data.max[row])]
  const whose = (ranks) => (name.startsWith("rank") ? "" : ` (rank ${ranks[row]})`)
  if (low !== high) parts.push(`from ${low}${whose(data.min_rank)} to ${high}${whose(data.max_rank)}`)
  if (!Number.isNaN(data.not_finite[row])) parts.push(parts.length ? "some NaN or infinite" : "NaN or infinite")
  text.push((label && `${label}: `) + parts.join(", "))
}
const near = marks.data.text.filter((_, row) => Math.abs(marks.data.x[row] - value) <= NEAR)
text.push(...near.slice(0, MARKS))
if (near.length > MARKS) text.push(`and ${near.length - MARKS} more`)
return text.join("\n") || "Nothing was measured here"
