"""Every private torch API that the library uses, with what older releases need in its place."""
