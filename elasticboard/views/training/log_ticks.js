// Returns the ticks of a log scale. Bokeh's own leave an axis of one or two decades with a single label.

const [low, high] = [cb_data.start, cb_data.end]
const decades = Math.log10(high / low)
const ticks = []
if (!(decades > 0 && decades < Infinity)) return ticks
if (decades < 0.7) {
  const size = 10 ** Math.floor(Math.log10((high - low) / 5))
  const step = size * [1, 2, 5, 10].find((factor) => (high - low) / (size * factor) <= 5)
  for (let index = Math.ceil(low / step); index * step <= high; index++) ticks.push(index * step)
  return ticks
}
const factors = decades < 2 ? [1, 2, 5] : decades < 3 ? [1, 3] : [1]
for (let power = Math.floor(Math.log10(low)); 10 ** power <= high; power += Math.ceil(decades / 6)) {
  ticks.push(...factors.map((factor) => factor * 10 ** power))
}
return ticks.filter((tick) => low <= tick && tick <= high)
