package archive

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/patternmatcher"
	"github.com/moby/patternmatcher/ignorefile"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Ignore is a .dockerignore file. The nil one ignores nothing.
type Ignore struct {
	patterns *patternmatcher.PatternMatcher
}

// ReadIgnore reads DOCKERFILE.dockerignore if there is one, or else the .dockerignore in dir.
func ReadIgnore(dir, dockerfile string) (*Ignore, error) {
	candidates := []string{filepath.Join(dir, ".dockerignore")}
	if dockerfile != "" {
		candidates = slices.Insert(candidates, 0, dockerfile+".dockerignore")
	}
	for _, name := range candidates {
		text, err := os.ReadFile(name)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return nil, err
		}
		ignore, err := parseIgnore(text)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
		return ignore, nil
	}
	return nil, nil
}

// parseIgnore refuses what it cannot read, since a pattern that matches nothing ships a secret.
func parseIgnore(text []byte) (*Ignore, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), text)
	if err != nil {
		return nil, err
	}
	var all []string
	for i, line := range strings.Split(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(text)), "\n") {
		patterns, err := ignorefile.ReadAll(strings.NewReader(line))
		if err == nil && len(patterns) > 0 && (strings.Contains(line, "\x00") || strings.ToValidUTF8(line, "") != line) {
			err = errors.New("not UTF-8 text; save the file as UTF-8")
		}
		if err == nil {
			_, err = patternmatcher.New(patterns)
		}
		if err != nil {
			return nil, fmt.Errorf("line %d: %w", i+1, err)
		}
		all = append(all, patterns...)
	}
	matcher, err := patternmatcher.New(all)
	return &Ignore{matcher}, err
}

// skips reports whether a path is left out. The error is fs.SkipDir if all beneath it is too.
func (i *Ignore) skips(name string, folder bool) (bool, error) {
	if i == nil {
		return false, nil
	}
	skip, err := i.patterns.MatchesOrParentMatches(name)
	if err != nil || !skip || !folder {
		return skip, err
	}
	for _, pattern := range i.patterns.Patterns() {
		text := pattern.String()
		fixed := text[:strings.IndexAny(text+"*", `*?[\`)]
		if pattern.Exclusion() && (strings.HasPrefix(fixed, name+"/") || fixed != text && strings.HasPrefix(name+"/", fixed)) {
			return true, nil // an exception may bring back something inside
		}
	}
	return true, fs.SkipDir
}
