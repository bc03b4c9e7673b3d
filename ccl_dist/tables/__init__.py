"""Read a table, screen its rows, and encode its columns. A table goes through these modules in turn:

1. `reading` opens a file as a `Table`, and `targets` reads the groups and labels from it.
2. `screening` finds the rows that belong together, and `splits` keeps them in one part.
3. `columns` has `inference` decide what each input holds. The resulting `features` encode it as numbers.
4. `checks` warns of what looks wrong, such as an input that gives a label away.
"""
