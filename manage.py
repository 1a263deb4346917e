#!/usr/bin/env python3
from portal.manage import main

if __name__ == "__main__":
    main()
