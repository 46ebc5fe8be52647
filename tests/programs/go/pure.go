//go:build !cgo

package main

func callC() uint64 { return 1 }
