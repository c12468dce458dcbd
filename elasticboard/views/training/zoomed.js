// Notes that the user has zoomed, panned or zoomed out, and tells surface.js, which asks for finer data.

x_range.zoomed = cb_obj.event_name !== "doubletap"
// Every figure hears of a zoom, but only one of a double click. Each fits itself when its state changes.
if (x_range.zoomed) fit.execute(cb_obj)
else for (const each of x_range.states) each.properties.data.change.emit()
const detail = x_range.zoomed ? [x_range.start, x_range.end].map((x) => x / scale - shift) : null
const event = new CustomEvent("curveszoomed", { detail, bubbles: true, composed: true })
cb_context.index.find_one(cb_obj.origin)?.el.dispatchEvent(event)
