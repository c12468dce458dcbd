// Labels a vertical axis briefly, so that a learning rate and a count of tokens take the same room.

const value = Number(tick.toPrecision(7))
const size = Math.abs(value)
return size !== 0 && (size < 0.001 || size >= 1e6) ? value.toExponential().replace("+", "") : `${value}`
