//go:build linux

package main

import (
	"bytes"
	"fmt"
	"html"
	"math"
	"slices"

	"github.com/verbline/verbline/internal/units"
)

// The chart's layout, in pixels.
const (
	chartWidth          = 1160
	plotLeft, plotRight = 370, 790
	plotTop, rowHeight  = 92, 20
)

// advantage turns a ratio of v's kind into how many times better Verbline is.
func (v verdict) advantage(ratio float64) float64 {
	if v.Metric.moreIsBetter() || v.Target.Faster {
		return ratio
	}
	return 1 / ratio
}

// chart draws each row that has a target, and a peer other than Verbline itself, as a bar
// from parity, on a scale of powers of two.
func (rep report) chart() []byte {
	rows := slices.DeleteFunc(slices.Clone(rep.Rows), func(v verdict) bool {
		return v.Ratio == 0 || v.goal() == "" || v.Status == tooFew || v.Peer.Label == shm.String()
	})
	low, high := -1.0, 1.0
	for _, v := range rows {
		low = min(low, math.Floor(math.Log2(v.advantage(v.Ratio))))
		high = max(high, math.Ceil(math.Log2(v.advantage(v.Ratio))))
	}
	x := func(advantage float64) float64 {
		return plotLeft + (plotRight-plotLeft)*(math.Log2(advantage)-low)/(high-low)
	}
	bottom := plotTop + rowHeight*len(rows)

	var svg bytes.Buffer
	text := func(x float64, y int, attributes, s string) {
		fmt.Fprintf(&svg, "<text x=\"%.1f\" y=\"%d\" %s>%s</text>\n", x, y, attributes, html.EscapeString(s))
	}
	box := func(x float64, y int, width float64, height int, colour string) {
		fmt.Fprintf(&svg, "<rect x=\"%.1f\" y=\"%d\" width=\"%.1f\" height=\"%d\" fill=\"%s\"/>\n", x, y, width, height, colour)
	}
	const ink, grey, blue, orange = "#1f2328", `fill="#59636e"`, "#2f7ed8", "#e8710a"
	fmt.Fprintf(&svg, "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%d\" viewBox=\"0 0 %[1]d %[2]d\" "+
		"font-family=\"Helvetica, Arial, sans-serif\" font-size=\"12\" fill=\"%s\">\n", chartWidth, bottom+16, ink)
	box(0, 0, chartWidth, bottom+16, "#fff")
	text(16, 28, `font-size="17" font-weight="bold"`, "How many times better Verbline does than each peer")
	text(16, 48, grey, fmt.Sprintf("From %d interleaved rounds on %s", rep.Rounds, rep.Machine))
	for i := 0; i < len(rows); i += 2 {
		box(8, plotTop+i*rowHeight, chartWidth-16, rowHeight, "#f6f8fa")
	}
	step := math.Ceil((high - low) / 12)
	for power := step * math.Ceil(low/step); power <= high; power += step {
		label := fmt.Sprintf("%g×", math.Exp2(power))
		if power < 0 {
			label = fmt.Sprintf("1/%g", math.Exp2(-power))
		}
		box(x(math.Exp2(power))-0.5, plotTop, 1, bottom-plotTop, "#d1d9e0")
		text(x(math.Exp2(power)), plotTop-8, `text-anchor="middle" `+grey, label)
	}
	box(x(1)-0.5, plotTop, 1, bottom-plotTop, "#818b98")
	text(plotRight+160, plotTop-8, `text-anchor="end" `+grey, "Verbline")
	text(plotRight+175, plotTop-8, grey, "Peer")
	for i, v := range rows {
		y, tip, colour := plotTop+i*rowHeight, x(v.advantage(v.Ratio)), blue
		if v.advantage(v.Ratio) < 1 {
			colour = orange
		}
		text(plotLeft-10, y+14, `text-anchor="end"`, v.title())
		box(min(x(1), tip), y+4, max(math.Abs(tip-x(1)), 1), 12, colour)
		text(plotRight+60, y+14, `text-anchor="end" font-weight="bold"`, units.Figures(v.advantage(v.Ratio))+"×")
		text(plotRight+160, y+14, `text-anchor="end"`, v.Metric.format(v.Ours.Median))
		text(plotRight+175, y+14, grey, v.Metric.format(v.Peer.Median)+", "+v.Peer.Label)
	}
	svg.WriteString("</svg>\n")
	return svg.Bytes()
}
