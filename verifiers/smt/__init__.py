"""Functions, proved equal to a specification by Z3."""
