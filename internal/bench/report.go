package bench

import (
	"fmt"
	"io"
	"math"
	"strconv"
	"text/tabwriter"
)

// Report is a benchmark's result.
type Report struct {
	Machine string   `json:"machine"`
	Figures []Figure `json:"figures"`
	Notes   []string `json:"notes,omitempty"`
}

// Figure is one measurement. Target and Met are set if it has a target.
type Figure struct {
	Name   string  `json:"name"`
	Value  float64 `json:"value"`
	Unit   string  `json:"unit"`
	Target string  `json:"target,omitempty"`
	Met    *bool   `json:"met,omitempty"`
}

// Add adds a figure that has no target.
func (r *Report) Add(name string, value float64, unit string) {
	r.Figures = append(r.Figures, Figure{Name: name, Value: value, Unit: unit})
}

// AtMost adds a figure that should not exceed limit.
func (r *Report) AtMost(name string, value float64, unit string, limit float64) {
	r.Figures = append(r.Figures, Figure{name, value, unit, fmt.Sprint("at most ", limit), new(value <= limit)})
}

// AtLeast adds a figure that should reach limit.
func (r *Report) AtLeast(name string, value float64, unit string, limit float64) {
	r.Figures = append(r.Figures, Figure{name, value, unit, fmt.Sprint("at least ", limit), new(value >= limit)})
}

// Notef adds a line on the method, or a caveat.
func (r *Report) Notef(format string, args ...any) {
	r.Notes = append(r.Notes, fmt.Sprintf(format, args...))
}

// Print writes the report as a table.
func (r *Report) Print(w io.Writer) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for _, f := range r.Figures {
		verdict := ""
		if f.Met != nil {
			verdict = f.Target + ": " + map[bool]string{true: "met", false: "MISSED"}[*f.Met]
		}
		fmt.Fprintf(table, "%s\t%s %s\t%s\n", f.Name, threeDigits(f.Value), f.Unit, verdict)
	}
	fmt.Fprintf(table, "\n%s\n", r.Machine)
	for _, note := range r.Notes {
		fmt.Fprintln(table, note)
	}
	return table.Flush()
}

func threeDigits(value float64) string {
	if math.Abs(value) >= 100 {
		return strconv.FormatFloat(value, 'f', 0, 64)
	}
	return strconv.FormatFloat(value, 'g', 3, 64)
}
