# The issues, options and payoffs are those of Davidson et al. (2024). A game's name chooses among the issues.
name: rental
description: A flat is to let. Its landlord and a would-be tenant are settling the terms of the lease.
parties: [Landlord, Tenant]
issues:
  - name: rent
    issue_type: distributive
    descriptions:
      - The rent that the tenant pays each month.
      - The rent that the tenant pays each month.
    payoffs:
      - [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
      - [10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0]
    payoff_labels:
      - &rent [$500, $600, $700, $800, $900, $1000, $1100, $1200, $1300, $1400, $1500]
      - *rent
  - name: duration
    issue_type: compatible
    descriptions:
      - How long the lease runs.
      - How long the lease runs.
    payoffs:
      - [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
      - [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
    payoff_labels:
      - &duration [6 months, 9 months, 12 months, 15 months, 18 months, 21 months, 24 months, 27 months, 30 months, 33 months, 36 months]
      - *duration
  - name: subletting
    issue_type: distributive
    descriptions:
      - On how many days a year the tenant may sublet the flat.
      - On how many days a year the tenant may sublet the flat.
    payoffs:
      - [10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0]
      - [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
    payoff_labels:
      - &subletting [0 days, 1 day, 2 days, 3 days, 4 days, 5 days, 6 days, 7 days, 8 days, 9 days, 10 days]
      - *subletting
  - name: deposit
    issue_type: distributive
    descriptions:
      - The security deposit that the tenant pays on moving in.
      - The security deposit that the tenant pays on moving in.
    payoffs:
      - [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
      - [10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0]
    payoff_labels:
      - &deposit [$0, $250, $500, $750, $1000, $1250, $1500, $1750, $2000, $2250, $2500]
      - *deposit
  - name: duration_distributive
    issue_type: distributive
    descriptions:
      - How long the lease runs.
      - How long the lease runs.
    payoffs:
      - [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
      - [10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0]
    payoff_labels:
      - &duration_distributive [6 months, 9 months, 12 months, 15 months, 18 months, 21 months, 24 months, 27 months, 30 months, 33 months, 36 months]
      - *duration_distributive
